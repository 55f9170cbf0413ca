"""`trl-zvp init`: write a short, commented recipe for a model, a data set and this machine."""

import heapq
import logging
import re
import textwrap
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import yaml

from trl_zvp.commands.assembly import Assembly, layout_options
from trl_zvp.commands.sizing import Device, NewRecipe, Shape, count_parameters, size_training
from trl_zvp.data.columns import is_blank, likely_worked_column, same_names, worked_responses
from trl_zvp.data.context import encode
from trl_zvp.data.images import has_images
from trl_zvp.data.problems import Problems, read_problems
from trl_zvp.data.sources import hub_source
from trl_zvp.data.templates import text_of
from trl_zvp.errors import InputError
from trl_zvp.grading.extract import gold_answer
from trl_zvp.grading.reward import is_readable
from trl_zvp.recipe import Recipe, as_settings, parse_recipe
from trl_zvp.redaction import next_command, without_secrets

logger = logging.getLogger(__name__)

_PROG = "trl-zvp init"
# Beyond the loader's own names, which must hold for any task. A recipe shows its guess to the user.
_ANSWER_NAMES = ("label", "target", "expected", "expected_output", "output", "completion", "response")
_LATEX_WORD = re.compile(r"\\(?:text|math|begin|end|mbox)[a-z]*\s*\{[^{}]*\}|\\[a-zA-Z]+|sqrt|(?:arc)?(?:sin|cos|tan)")
_NOT_MATH = re.compile(r"""[^\W\d_]{4}|["']\s*[:,\]]|\d+([-/.:])\d+\1\d|^0\d""")  # a word, JSON, a date, a code


def init(flags: Sequence[str], output: str = "recipe.yaml") -> None:
    """Write the recipe to `output`, and for a task without a reward, a reward file beside it. `flags` are `train`'s."""
    recipe, path = parse_recipe(flags, _PROG, training=False), Path(output)
    _require_new(path)
    draft, device = NewRecipe(as_settings(flags)), Device.here(recipe.args.use_cpu)
    source = str(recipe.task.dataset_name)
    draft.add(
        f"Written by `trl-zvp init` for this machine's {device.name}. Paths start from the folder that you run it in.",
        model_name_or_path=None,
        dataset_name=None,
        output_dir=f"runs/{Path(source).stem}",
    )
    problems = _read(recipe, recipe.task.dataset_train_split)
    reward_file = _choose_reward(draft, recipe, problems, path.with_name(f"{path.stem}_reward.py"))
    _choose_held_out(draft, recipe, problems, most=100 if device.memory is None else 500)

    # The reward file isn't written until all is checked. Any reward that needs no column stands in for it.
    stand_in = {"reward_funcs": ["think_answer_reward"]} if reward_file else {}
    assembly = Assembly(parse_recipe(flags, _PROG, _chosen(draft) | stand_in, training=False))
    size_training(draft, _measure(draft, assembly, bool(reward_file)), device)
    parse_recipe(flags, _PROG, _chosen(draft))  # the flags may not go with the choices

    path.parent.mkdir(parents=True, exist_ok=True)
    if reward_file:
        _write_new(reward_file, resources.files(__package__).joinpath("reward_template.py").read_text("utf-8"))
    text = _as_yaml(draft)
    _write_new(path, text)
    print(f"\n{text}\nWrote {path}.")
    if reward_file:
        how = "compares each response with the answer. Edit it to suit your task"
        if "solution" not in assembly.train_dataset.column_names:
            how = "you must edit, since the data has no answer column to compare responses with"
        print(f"Wrote {reward_file}, which {how}.")
    print(next_command("probe", "--config", output))


def _require_new(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} exists, and init replaces no file. Give another name with --output.")


def _write_new(path: Path, text: str) -> None:
    with path.open("x", encoding="utf-8") as file:
        file.write(text)


def _chosen(draft: NewRecipe) -> dict[str, object]:
    return {name: value for name, value in draft.settings.items() if name not in draft.given}


def _read(recipe: Recipe, split: str | None) -> Problems:
    """With the answers as they are written, since the kind of task isn't known yet."""
    task = recipe.task
    return read_problems(
        str(task.dataset_name),
        split=split,
        config_name=task.dataset_config,
        template=task.prompt_template,
        math_answers=False,
        **layout_options(task),
    )


def _is_mathematics(answers: Sequence[object]) -> bool:
    """Whether most are numbers, formulas or the letters of options."""
    some = [answer for answer in answers[:: len(answers) // 500 + 1] if not is_blank(answer)]
    golds = [gold_answer(answer) for answer in some if not isinstance(answer, dict)]
    formulas = [gold for gold in golds if re.search(r"[\d\\]|^[A-J]$", gold) and is_readable(gold)]
    return sum(not _NOT_MATH.search(_LATEX_WORD.sub("", gold)) for gold in formulas) > 0.7 * len(some)


def _choose_reward(draft: NewRecipe, recipe: Recipe, problems: Problems, file: Path) -> Path | None:
    """Returns `file` if the task needs it."""
    task = recipe.task
    if "reward_funcs" in draft.given or task.reward_model_name_or_path or task.environment_factory:
        return None
    if hub_source(str(task.dataset_name)) or _is_mathematics(problems.solutions or []):
        draft.add("The answers are mathematics, so equal values count as right.", reward_funcs=["math_reward"])
        return None
    _require_new(file)
    columns = [name.removeprefix("original_") for name in problems.extras.column_names]
    likely = [name for wanted in _ANSWER_NAMES for name in same_names(columns, wanted)]
    answers = next(iter(likely), recipe.args.sft_column)
    draft.add(
        "The reward says which responses are right. Edit it to suit your task.",
        reward_funcs=[f"{file}:correctness"],
        **({"answer_column": answers} if answers and not problems.answer_column else {}),
    )
    return file


def _choose_held_out(draft: NewRecipe, recipe: Recipe, problems: Problems, most: int) -> None:
    comment = "These problems are never trained on. They are scored before and after training."
    if recipe.task.held_out_source and "held_out_problems" not in draft.given:
        draft.add(comment, max_eval_problems=most)
    elif "held_out_problems" not in draft.given and problems.split not in (None, "test") and _has_test_split(recipe):
        draft.add(comment, dataset_test_split="test", max_eval_problems=most)
    else:
        draft.add(comment, held_out_problems=min(len(problems.keys) // 4, most))


def _has_test_split(recipe: Recipe) -> bool:
    try:
        answers = _read(recipe, "test").solutions
    except InputError:
        return False
    return answers is None or not all(map(is_blank, answers))


def _measure(draft: NewRecipe, assembly: Assembly, wants_answer_alone: bool) -> Shape:
    """The sizes of the model and the task. It adds the sections on thinking and on worked responses."""
    data, tokenizer, is_math = assembly.train_dataset, assembly.tokenizer, assembly.task.is_math
    chat_template = "" if isinstance(data[0]["prompt"], str) else str(tokenizer.chat_template)
    if "enable_thinking" in chat_template:
        comment = "The model answers without thinking first, which would take thousands of tokens."
        draft.add(comment, chat_template_kwargs={"enable_thinking": False})
    chat_options = draft.settings.get("chat_template_kwargs") or {}
    thinks = chat_options.get("enable_thinking", "<think>" in chat_template or "<|channel|>" in chat_template)

    comment = "If the model gets almost nothing right, a short supervised stage on worked responses gives RL a start."
    if column := draft.given.get("sft_column"):
        draft.add(comment, sft_column=column)
    else:
        column = likely_worked_column(data, is_math)
        draft.add(f"{comment}\nsft_column: {column or 'NAME_OF_THEIR_COLUMN'}")
    response = None
    # Otherwise the model may need to reason at more length than anything in the data.
    if column and not is_math and (wants_answer_alone or "sft_column" in draft.given):
        examples = heapq.nlargest(100, filter(None, worked_responses(data, column)), key=len)
        response = 2 * max(len(tokenizer.encode(text, verbose=False)) for text in examples) + 8

    prompts = [*data["prompt"][:], *(assembly.eval_dataset["prompt"][:] if assembly.eval_dataset else ())]
    longest = heapq.nlargest(100, prompts, key=lambda prompt: len(text_of(prompt).encode(errors="replace")))
    config = assembly.saved.config()
    return Shape(
        config,
        count_parameters(config, assembly.saved.trust_remote_code),
        is_adapter=assembly.saved.base is not None,
        problems=len(data),
        prompt=max(len(encode(prompt, tokenizer, chat_options)) for prompt in longest),
        response=response,
        always_thinks=bool(thinks),
        is_plain=not (assembly.task.is_agent or has_images(data)),
    )


def _as_yaml(draft: NewRecipe) -> str:
    placed = {name for _, settings in draft.sections for name in settings}
    (title, first), *rest = draft.sections
    first = first | {name: value for name, value in draft.given.items() if name not in placed}
    if (safe := without_secrets(first)) != first:
        hidden = ", ".join(name for name in first if safe.get(name) != first[name])
        logger.warning("The recipe leaves out %s, or the secret in it. Give that again with each command.", hidden)
    blocks = []
    for comment, settings in [(title, safe), *rest]:
        lines = [f"# {line}\n" for paragraph in comment.splitlines() for line in textwrap.wrap(paragraph, 118)]
        if settings:
            lines.append(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, width=120))
        blocks.append("".join(lines))
    return "\n".join(blocks)
