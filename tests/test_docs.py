"""The manual's Python examples run, and its links lead somewhere."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests.support import ROOT, TOKENIZER, settings
from trl_zvp import ZVPConfig, load_problems, math_reward

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks" / "README.md"])


def parts(page):
    """Prose and code in turn."""
    return re.split(r"(?m)^ *```", page.read_text(encoding="utf-8"))


def examples(page):
    return [code.removeprefix("python") for code in parts(page)[1::2] if code.startswith("python")]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, model_dir, started):
    """In the page's order, with a tiny model in place of any from the Hub, and one short update in place of many."""
    monkeypatch.chdir(tmp_path)
    for name, numbers in (("problems.jsonl", range(4)), ("test.jsonl", range(4, 6))):
        rows = [{"problem": f"{n}+1=", "answer": str(n + 1), "worked": f"\\boxed{{{n + 1}}}"} for n in numbers]
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = settings("runs/recipe", model_name_or_path=model_dir, dataset_name="problems.jsonl")
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe | {"eval_dataset_name": "test.jsonl"}))
    given = {"model": model_dir, "reward_funcs": math_reward, "args": ZVPConfig(**settings("runs/given"))}
    given |= {"train_dataset": load_problems("problems.jsonl"), "eval_dataset": load_problems("test.jsonl")}
    given |= {"tokenizer": TOKENIZER, "__name__": "__main__"}
    for code in examples(page):
        code = re.sub(r'"(Qwen|HuggingFaceTB)/[^"]+"', json.dumps(model_dir), code)
        code = re.sub(r'(max_steps(=|": ))\d+', r"\g<1>1", code)
        exec(re.sub(r'(max_completion_length(=|": ))\d+', r"\g<1>12", code), given)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_has_its_target(page):
    assert len(parts(page)) % 2 == 1, "a block of code isn't closed"
    for name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", "".join(parts(page)[::2])):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", "".join(parts(target)[::2]))
            assert anchor in [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]
