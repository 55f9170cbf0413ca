import logging
from types import SimpleNamespace

import pytest
from datasets import Dataset

from benchmarks.characters import character_tokenizer
from trl_zvp import InputError, ZVPWarning, load_problems
from trl_zvp.data.problems import read_problems
from trl_zvp.data.templates import TEMPLATES, choose_template, compose_template, infer_template

SYSTEM = {"role": "system", "content": "Be brief."}
COUNTDOWN = Dataset.from_dict({"nums": [[3, 6], [1, 2, 4], [5, 5]], "target": [2, 7, 25]})
CHATML = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"


@pytest.mark.parametrize(
    ("name", "end", "chat_template", "expected"),
    [
        ("Qwen/Qwen3-1.7B-Base", "<|endoftext|>", CHATML, "base"),
        ("Qwen/Qwen3-1.7B-Base", "<|im_end|>", CHATML, "base"),
        ("Qwen/Qwen2.5-Math-1.5B", "<|endoftext|>", CHATML, "base"),
        ("./model", "<|endoftext|>", CHATML, "base"),
        ("./Qwen3-8B-Base", "<|im_end|>", CHATML, "base"),
        ("./models--Qwen--Qwen3-8B-Base/snapshots/0a1b", "<|im_end|>", CHATML, "base"),
        ("someone/plain", "</s>", None, "base"),
        ("Qwen/Qwen3-1.7B", "<|im_end|>", CHATML, "chat"),
        ("someone/Qwen3-1.7B-Base-SFT", "<|endoftext|>", CHATML, "chat"),
        ("./base", "<|im_end|>", CHATML, "chat"),
        ("./run1-base", "<|im_end|>", CHATML, "chat"),
        ("./8b-base/tuned", "<|im_end|>", CHATML, "chat"),
        ("./gemma", "<eos>", "<start_of_turn>{{ messages }}<end_of_turn>", "chat"),
        ("./phi", "<|endoftext|>", "{{ messages }}<|end|>{{ eos_token }}", "chat"),
    ],
)
def test_auto_tells_base_models_from_chat_models(tmp_path, monkeypatch, caplog, name, end, chat_template, expected):
    monkeypatch.chdir(tmp_path)
    if name.startswith("./"):
        (tmp_path / name).mkdir(parents=True)
    with caplog.at_level(logging.INFO, "trl_zvp"):
        tokenizer = SimpleNamespace(name_or_path=name, eos_token=end, chat_template=chat_template)
        assert choose_template("auto", tokenizer) == expected
    assert f"prompt template '{expected}', as {name} " in caplog.text


def test_the_character_tokenizer_chats():
    assert choose_template("auto", character_tokenizer()) == "chat"
    assert choose_template("auto", character_tokenizer(), is_math=False) == "user"


def user(text):
    return {"role": "user", "content": text}


def prompt(template, math_answers=True, answer_column=None, **row):
    data = Dataset.from_list([row])
    return load_problems(data, template=template, math_answers=math_answers, answer_column=answer_column)[0]["prompt"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{context} {Level} {a}{b} {A} {x} {}", "{a} {problem} 5 12 {A} {x} {}"),
        (r"{a} \times {b}\n{level} \text{Level: }{level}", r"1 \times 2\n5 \text{Level: }5"),
        (r"\frac{{a}}{{b}} \text{problem}", r"\frac{1}{2} \text{b}?"),
        (r"\frac{a}{b} \text{level} \sqrt[3]{a} x^{a}_{b} \{a\} \frac {\sqrt{a}} {b} \binom{a}{b}", None),
        (r'\boxed{answer} {answer} {solution} {original_solution} {"level": 1}', None),
    ],
)
def test_what_is_filled_in(template, expected):
    row = {"question": "{b}?", "context": "{a} {problem}", "a": 1, "b": 2, "level": 5, "answer": 9, "solution": "Add."}
    whole = "{context}|" + template + "|{problem}"
    assert prompt(whole, **row) == f"{{a}} {{problem}}|{expected or template}|{{b}}?"


@pytest.mark.parametrize(
    ("field", "row"),
    [
        ("result", {"problem": "?", "result": 9, "answer_column": "result"}),
        ("result", {"problem": "?", "result": 9, "answer_column": "Result", "math_answers": False}),
        ("meta", {"problem": "?", "meta": {"gold": 9}, "answer_column": "meta.gold"}),
        ("target", {"input": "?", "target": 9}),
        ("label", {"question": "?", "options": ["1", "2"], "label": "B"}),
    ],
)
def test_the_gold_answer_is_never_filled_in(field, row):
    with pytest.warns(ZVPWarning, match="holds the gold answers"):
        assert prompt(f"{{{field}}} {{problem}}", **row).startswith(f"{{{field}}} ?")


def test_a_task_without_a_problem_column(tmp_path):
    template = "Use {nums} to reach {target}."
    data = load_problems(COUNTDOWN, template=template, math_answers=False)
    assert data[0] == {"prompt": "Use [3, 6] to reach 2.", "nums": [3, 6], "target": 2}
    assert infer_template(data) == infer_template(data.shuffle(seed=0)) == template
    (tmp_path / "p.csv").write_text("Week 3, Monday\nnums;target\n3 6;2\n;\n")
    problems = read_problems(tmp_path / "p.csv", template=template, math_answers=False)
    assert problems.prompts([user(template)]) == [[user("Use 3 6 to reach 2.")]]
    with pytest.raises(InputError, match="read for a template without it"):
        problems.prompts("chat")
    with pytest.raises(InputError, match="no answer column"):
        load_problems(COUNTDOWN, template=template)
    with pytest.raises(InputError, match=r"none of \['numbers'\] is a column.*\['nums', 'target'\]"):
        load_problems(COUNTDOWN, template="Use {numbers}.", math_answers=False)


@pytest.mark.parametrize("name", ["context", "Body"])
def test_a_named_column_counts_as_used(name):
    data = Dataset.from_dict({name: ["Ann has 3.", "Bo has 3."], "question": ["How many?"] * 2, "answer": [3, 3]})
    template = f"Q: {{problem}} Given: {{{name}}}"
    data = load_problems(data, template=template, deduplicate=True)
    assert data["prompt"][:] == ["Q: How many? Given: Ann has 3.", "Q: How many? Given: Bo has 3."]
    assert infer_template(data) == template


@pytest.mark.parametrize(
    ("template", "warning"),
    [
        ("{hnt} {problem}", r"\{hnt\} stays as typed"),
        ("{hint} {problem}", "empty in 1 of the rows, first in row 2"),
        ("{level}", "column 'problem' is left out"),
    ],
)
def test_what_a_prompt_would_lack_is_named(template, warning):
    data = Dataset.from_dict({"problem": ["a", "b"], "hint": ["Add.", None], "level": [1, 2], "answer": [1, 2]})
    with pytest.warns(ZVPWarning, match=warning):
        load_problems(data, template=template)


def test_composing():
    assert compose_template("base") == TEMPLATES["base"]
    assert compose_template("Q: {problem}", as_chat=True) == [user("Q: {problem}")]
    assert compose_template("raw", system_prompt="Be brief.") == [SYSTEM, user("{problem}")]
    assert compose_template("chat", system_prompt="Be brief.") == [SYSTEM, *TEMPLATES["chat"]]
    with pytest.raises(InputError, match="Keep one of them"):
        compose_template([SYSTEM, user("{problem}")], system_prompt="Be kind.")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_system_prompt_before_ready_made_messages(name):
    turns = [user("Add 1."), {"role": "assistant", "content": "To?"}, user("To 2.")]
    source = Dataset.from_dict({"prompt": [[{"role": "system", "content": "Count."}, *turns], turns], "answer": [3, 3]})
    data = load_problems(source, template=compose_template(name, system_prompt="Be brief."))
    assert data["prompt"][:] == [[{"role": "system", "content": "Be brief.\n\nCount."}, *turns], [SYSTEM, *turns]]
    assert infer_template(data) == [SYSTEM, *TEMPLATES["chat"]]
    assert load_problems(source, template=compose_template(name, as_chat=True))["prompt"][:] == source["prompt"][:]
