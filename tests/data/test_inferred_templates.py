"""The template that is saved with a model comes from the prompts that it trained on."""

import pytest
from datasets import Dataset, load_from_disk

from trl_zvp import load_problems
from trl_zvp.data.templates import TEMPLATES, infer_template

TEXTS = ["a", " What is {x} + \\1? ", "Name a prime."]
SYSTEM = {"role": "system", "content": "Be brief."}


def user(text):
    return [{"role": "user", "content": text}]


def source(column="problem", cells=TEXTS):
    return Dataset.from_dict({"level": ["a", "b", "a"], column: cells, "answer": ["1", "2", "3"]})


@pytest.mark.parametrize("column", ["problem", "prompt", "task"])
@pytest.mark.parametrize("template", [*TEMPLATES, "a {problem} \\boxed{} {problem}", [SYSTEM, *user("Q: {problem}")]])
def test_the_template_that_made_the_prompts(column, template):
    data = load_problems(source(column), template=template, problem_column=column)
    assert infer_template(data) == TEMPLATES.get(str(template), template)


@pytest.mark.parametrize("template", ["chat", "base", "Q: {problem} A:", [SYSTEM, *user("Q: {problem}")]])
def test_ready_made_messages(template):
    data = load_problems(source("prompt", [user(text) for text in TEXTS]), template=template)
    assert infer_template(data) == TEMPLATES.get(str(template), template)


def test_it_follows_the_data(tmp_path):
    data = load_problems(source())
    data.save_to_disk(tmp_path)
    for same in (data.select([2, 1]), data.select([0]), data.shuffle(seed=1), load_from_disk(tmp_path)):
        assert infer_template(same) == TEMPLATES["chat"]
    assert infer_template(data.map(lambda row: {"prompt": [SYSTEM, *row["prompt"]]})) == [SYSTEM, *TEMPLATES["chat"]]


def test_none_where_no_template_gives_every_prompt():
    data = load_problems(Dataset.from_dict({"problem": [f"p{n}" for n in range(500)], "answer": range(500)}))
    one_differs = data.map(lambda row, n: {"prompt": user("Hi") if n == 377 else row["prompt"]}, with_indices=True)
    for other in (one_differs, data.remove_columns("problem"), data.to_iterable_dataset(), data.select([]), None):
        assert infer_template(other) is None
