"""Made-up problems in the columns of public data sets arrive whole, or stop with the cause."""

import json
from pathlib import Path

import datasets
import pytest
from datasets import Dataset, DatasetDict

from trl_zvp import InputError, load_problems
from trl_zvp.data.problems import read_problems
from trl_zvp.data.templates import TEMPLATES, infer_template

FILES = Path(__file__).parent / "layouts"
EXPECTED = json.loads((FILES / "expected.json").read_text())
Q, TEXTS = "Which is prime?", ["21", "29", "33"]
ASKED = f"{Q}\n\n(A) 21\n(B) 29\n(C) 33\n\nAnswer with the letter of the right option."
LABELLED = [{"label": label, "text": text} for label, text in zip("ABC", TEXTS, strict=True)]
HUMAN, GOLD = {"from": "human", "value": Q}, {"from": "assistant", "ground_truth": {"value": "29"}}
USER = {"role": "user", "content": Q}


def read(tmp_path, *rows, **options):
    (tmp_path / "p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = load_problems(tmp_path / "p.jsonl", template="raw", **options)
    return [(row["prompt"], row["solution"]) for row in data]


@pytest.mark.parametrize("name", EXPECTED)
def test_files(name):
    data = load_problems(FILES / name)
    assert all(part in data[0]["prompt"][0]["content"] for part in EXPECTED[name]["first_prompt_holds"])
    assert data[0]["solution"].removesuffix(".0") == EXPECTED[name]["first_answer"]
    assert infer_template(data) == TEMPLATES["chat"]


MULTIPLE_CHOICE = {
    "MMLU": {"question": Q, "choices": TEXTS, "answer": 1},
    "MMLU-Pro": {"question": Q, "options": TEXTS, "answer": "B", "answer_index": 1, "cot_content": ""},
    "ARC": {"question": Q, "choices": {"text": TEXTS, "label": ["1", "2", "3"]}, "answerKey": "2"},
    "ARC's files": {"question": {"stem": Q, "choices": LABELLED}, "answerKey": "B"},
    "CommonsenseQA": {
        "question": Q,
        "question_concept": "number",
        "choices": {"label": list("ABC"), "text": TEXTS},
        "answerKey": "B",
    },
    "AQuA": {"question": Q, "options": ["A)21", "B)29", "C)33"], "rationale": "Try each.", "correct": "B"},
    "AGIEval": {"passage": None, "question": Q, "options": ["(A)21", "(B)29", "(C)33"], "label": "B", "answer": None},
    "MathQA": {"Problem": Q, "Rationale": "Try each.", "options": "a ) 21 , b ) 29 , c ) 33", "correct": "b"},
    "MathQA's lists": {"Problem": Q, "options": "['a ) 21', 'b ) 29', 'c ) 33']", "correct": "b"},
    "a column each": {"input": Q, "A": "21", "B": "29", "C": "33", "D": "", "target": "B"},
    "an object": {"question": Q, "options": {"C": "33", "A": "21", "B": "29"}, "answer": "29", "answer_idx": "B"},
    "the option itself": {"question": Q, "choices": [21, 29, 33], "answer": 29},
}


@pytest.mark.parametrize("name", MULTIPLE_CHOICE)
def test_multiple_choice(tmp_path, name):
    assert read(tmp_path, MULTIPLE_CHOICE[name]) == [(ASKED, "B")]


@pytest.mark.parametrize(
    ("row", "problem", "answer"),
    [
        ({"Body": "Ann has 3", "Question": "How many?", "Answer": 3}, "Ann has 3\n\nHow many?", "3"),
        ({"Body": "Ann has 3.", "Question": "Ann has 3. How many?", "Answer": 3}, "Ann has 3. How many?", "3"),
        ({"body": "A rope.", "question": "How long?", "answer": "5 (m); 2 (cm2)"}, "A rope.\n\nHow long?", "5, 2"),
        ({"passage": "Odd ones.", "question": Q, "options": TEXTS, "label": "B"}, f"Odd ones.\n\n{ASKED}", "B"),
        ({"passage": None, "question": Q, "options": None, "label": None, "answer": "29"}, Q, "29"),
        ({"question": Q, "options": TEXTS, "label": ["A", "C"]}, ASKED, "A, C"),
        ({"query": "(A)21 (B)29?", "choices": ["(A)21", "(B)29"], "gold": [0]}, "(A)21 (B)29?", "A"),
        ({"prompt": "Is 3 odd or even?", "choices": ["even", "odd"], "answer": "odd"}, "Is 3 odd or even?", "odd"),
        ({"question": Q, "answer": "Step by step: it is 29.", "answer_number": 29}, Q, "29"),
        ({"iIndex": 1, "sQuestion": Q, "lEquations": ["x=29"], "lSolutions": [29.0]}, Q, "29.0"),
        ({"instruction": "Add 1 to 2", "input": "2", "output": "3"}, "Add 1 to 2\n\n2", "3"),
        ({"instruction": Q, "input": "", "output": "Try each in turn.", "answer": "29"}, Q, "29"),
        ([HUMAN, GOLD], Q, "29"),
        ({"0": HUMAN, "1": GOLD}, Q, "29"),
        ({"conversations": [HUMAN, {"from": "gpt", "value": "So \\boxed{29}."}]}, Q, "29"),
        ([{"from": "system", "value": "Hi"}, HUMAN, GOLD], [{"role": "system", "content": "Hi"}, USER], "29"),
        ({"messages": [USER, {"role": "assistant", "content": "#### 29"}]}, [USER], "29"),
        ({"problem": "Solve 2x = 6.", "a": 2, "b": 6, "answer": 1}, "Solve 2x = 6.", "1"),
        ({"problem": "Add 2 and 6.", "numbers": [2, 6], "context": None, "answer": 8}, "Add 2 and 6.", "8"),
        ({"problem": Q, "answer": "9 (red apples)"}, Q, "9"),
        *(({"problem": Q, "answer": kept}, Q, kept) for kept in ("2 (x)", "3 (mod 5)", "6 (million)", "2 (a + b)")),
    ],
)
def test_whole_problems(tmp_path, row, problem, answer):
    assert read(tmp_path, row) == [(problem, answer)]


def test_rows_with_and_without_options(tmp_path):
    rows = [MULTIPLE_CHOICE["AGIEval"], {"question": Q, "answer": "29"}]
    assert read(tmp_path, *rows) == [(ASKED, "B"), (Q, "29")]


def test_a_number_among_numbers(tmp_path):
    digits = ["1", "2", "3"]
    assert read(tmp_path, {"question": Q, "choices": digits, "answer": 2})[0][1] == "C"
    with pytest.raises(InputError, match="could be a place among the options"):
        read(tmp_path, {"question": Q, "options": digits, "answer": "2"})
    with pytest.raises(InputError, match=r"row 2: the answer '3' .* counted from 0"):
        read(tmp_path, *({"question": Q, "choices": TEXTS, "answer": place} for place in (1, 3)))
    with pytest.raises(InputError, match="Set options_count_from to 0 or 1"):
        read(tmp_path, {"question": Q, "options": TEXTS, "answer": 1})
    for first, letter in ((0, "B"), (1, "A")):
        row = {"question": Q, "options": TEXTS, "answer": 1}
        assert read(tmp_path, row, options_count_from=first) == [(ASKED, letter)]


@pytest.mark.parametrize("name", ["context", "Article", "table", "answerChoices", "option1", "Numbers", "options"])
def test_an_unused_part_of_the_problem_stops(tmp_path, name):
    rows = [{"question": Q, name: cell, "answer": "29"} for cell in (None, "21 | 29")]
    with pytest.raises(InputError, match=rf"row 2: column '{name}' .*\{{{name}\}}.*problem_column to 'question'"):
        read(tmp_path, *rows)
    assert read(tmp_path, *rows, problem_column="question") == [(Q, "29")] * 2


def test_preferred_splits(tmp_path, monkeypatch, problem_file):
    splits = {name: Dataset.from_list([{"problem": name, "answer": 1}]) for name in ("train", "validation", "test")}
    held_out = ("test", "validation", "train")
    for names in (["train", "validation", "test"], ["train", "validation"], ["train"]):
        DatasetDict({name: splits[name] for name in names}).save_to_disk(folder := tmp_path / names[-1])
        problems = read_problems(folder, default_splits=held_out)
        assert (problems.split, problems.problems, read_problems(folder).split) == (names[-1], names[-1:], "train")
    assert read_problems(tmp_path / "test", split="train", default_splits=held_out).split == "train"
    assert read_problems(problem_file, default_splits=held_out).split is None
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, split: splits[split] if split else DatasetDict(splits))
    found = [read_problems(name, default_splits=held_out).problems for name in ("math", "aime24", "someone/sums")]
    assert found == [["test"], ["train"], ["test"]]
