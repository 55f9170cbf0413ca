import json

import pytest
from datasets import Dataset

from trl_zvp import InputError, ZVPWarning, load_problems

PUBLIC = {
    "aime24": "204",
    "aime25": "70",
    "amc23": "27.0",
    "dapo_math_200": "34",
    "gsm8k_test": "18",
    "gsm8k_train_2000": "72",
    "math500": "\\left( 3, \\frac{\\pi}{2} \\right)",
    "math_train_1500": "0",
    "minerva": "1.6",
    "olympiadbench": "2",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_files_load_whole_and_in_order(public_data, name):
    path = public_data / f"{name}.jsonl"
    rows, data = (
        [json.loads(line) for line in path.read_bytes().splitlines()],
        load_problems(path, damaged_latex="keep"),
    )
    assert data[0]["solution"] == PUBLIC[name]
    for row, prompt in zip(rows, data["prompt"], strict=True):
        problem = row.get("problem") or row.get("question") or row["prompt"][0]["content"]
        assert problem.strip() in prompt[0]["content"]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"answer": 7, "solution": "So \\boxed{8}."}, "7"),
        ({"final_answer": ["$1$", "$2$"]}, "$1$, $2$"),
        ({"solution": "First \\boxed{1}, and at last $\\boxed{\\frac{1}{2}}$."}, "\\frac{1}{2}"),
        ({"answer": "3 + 4 = <<3+4=7>>7\n#### 1,007"}, "1,007"),
        ({"reward_model": {"style": "rule", "ground_truth": "34"}}, "34"),
    ],
)
def test_layouts(columns, expected):
    assert load_problems(Dataset.from_list([{"problem": "?", **columns}]))[0]["solution"] == expected


def test_named_and_extra_columns():
    data = Dataset.from_list([{"task": "?", "meta": {"gold": "5"}, "answer": "9", "level": 2, "solution": "Add."}])
    row = load_problems(data, problem_column="task", answer_column="meta.gold", template="raw")[0]
    assert (row["prompt"], row["solution"], row["level"], row["original_solution"]) == ("?", "5", 2, "Add.")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{x} {problem} \\boxed{}", "{x} \\1 {0} {problem} \\boxed{}"),
        ([{"role": "user", "content": "Q: {problem}"}], [{"role": "user", "content": "Q: \\1 {0} {problem}"}]),
    ],
)
def test_braces_and_backslashes_stay_text(template, expected):
    data = Dataset.from_list([{"problem": "\\1 {0} {problem}", "answer": "1"}])
    assert load_problems(data, template=template)[0]["prompt"] == expected


def test_built_in_templates_ask_for_a_box(problem_file):
    assert "\\boxed{}" in load_problems(problem_file, template="base")[0]["prompt"]
    assert "\\boxed{}" in load_problems(problem_file)[0]["prompt"][0]["content"]
    with pytest.raises(InputError, match="'chat', 'base', 'raw'"):
        load_problems(problem_file, template="instruct")


def test_a_subset_is_seeded_and_keeps_its_rows_together():
    data = Dataset.from_dict({"problem": [f"p{n}" for n in range(50)], "answer": range(50), "n": range(50)})
    first, again, other = (load_problems(data, max_problems=5, seed=seed, template="raw")[:] for seed in (1, 1, 2))
    assert first == again != other
    assert first["prompt"] == [f"p{n}" for n in sorted(first["n"])] == [f"p{s}" for s in first["solution"]]


def test_duplicates_go_only_when_asked():
    data = Dataset.from_dict({"problem": ["a", "b", "a", "a"], "answer": ["1", "2", "1", "3"], "n": range(4)})
    assert (len(load_problems(data)), load_problems(data, deduplicate=True)["n"][:]) == (4, [0, 1, 3])


def test_unreadable_gold_answers_are_counted_and_kept():
    with pytest.warns(ZVPWarning, match=r"1 of 2 gold answers can't be read \(row 2: '\?'"):
        assert len(load_problems(Dataset.from_dict({"problem": ["a", "b"], "answer": ["1", "?"]}))) == 2
