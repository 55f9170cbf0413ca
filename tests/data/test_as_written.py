"""Values reach a reward as the user wrote them, and what a format has changed is named."""

import json
import warnings

import datasets
import pytest
from datasets import Dataset, Json

from trl_zvp import InputError, ZVPWarning, load_problems
from trl_zvp.data.escapes import refuse_control_characters

VALUES = ["[2,5]", "025", [3, 6], {"x": 0.3, "n": 2**70}, " #### 7\n", "null", [1, 2.5, "1"], {}, [[]]]


def write(tmp_path, column, values):
    rows = [{"problem": f"p{n}", "answer": "1", column: value} for n, value in enumerate(values)]
    (tmp_path / "p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "p.jsonl"


def test_no_row_changes_another(tmp_path):
    answers = ["[2,5]", "025", [3, 6], 7, 0.5, 1e-7, 2**70]
    data = load_problems(write(tmp_path, "answer", answers))
    assert data["solution"][:] == ["[2,5]", "025", "3, 6", "7", "0.5", "0.0000001", str(2**70)]
    assert repr(data["answer"][:]) == repr(answers)
    assert load_problems(write(tmp_path, "answer", [7, 0.5]))["solution"][:] == ["7", "0.5"]


@pytest.mark.parametrize("values", [VALUES, [[3, 6], [1]], [{"a": 1}, {"b": None}], [[1], [0.1]], ["\\boxed{1} ", "2"]])
@pytest.mark.parametrize("size", [None, 1])
def test_other_tasks_get_their_answers_unchanged(tmp_path, values, size):
    data = load_problems(write(tmp_path, "answer", values), math_answers=False, max_problems=size)
    rows = data.shuffle(seed=0).map(lambda row: {"n": int(row["problem"][1:])})
    assert len(rows) == (size or len(values))
    assert [repr((row["solution"], row["answer"])) for row in rows] == [repr((values[n],) * 2) for n in rows["n"]]


@pytest.mark.parametrize(("math_answers", "solution"), [(True, "3, 6"), (False, [3, 6])])
def test_original_solution_stays(math_answers, solution):
    row = load_problems(Dataset.from_list([{"problem": "?", "solution": [3, 6]}]), math_answers=math_answers)[0]
    assert (row["solution"], row["original_solution"]) == (solution, [3, 6])


def test_a_mathematical_answer_inside_an_object(tmp_path):
    row = load_problems(write(tmp_path, "answer", [{"value": 5}]))[0]
    assert (row["solution"], row["answer"]) == ("5", {"value": 5})


def test_objects_with_their_own_keys_take_no_room_for_the_others(tmp_path):
    values = [{f"key{n}": n} for n in range(4000)]
    data = load_problems(write(tmp_path, "tests", values))
    assert isinstance(data.features["tests"], Json)
    assert data["tests"][:] == values


def test_conversations_of_one_turn_and_of_several(tmp_path):
    turns = [{"from": "human", "value": "Add."}, {"from": "gpt", "value": "2"}]
    (tmp_path / "p.json").write_text(json.dumps([{"conversations": turns}, {"conversations": turns * 2}]))
    data = load_problems(tmp_path / "p.json")
    assert ([len(prompt) for prompt in data["prompt"]], data["solution"][:]) == ([1, 3], ["2", "2"])


TYPED = [r"\frac{1}{2}", r"In \boxed{}", r"2 \times 3", r"5 \text{ m}", r"x \neq 0", r"(1\right)", r"\tan x", r"$\nu$"]


@pytest.mark.parametrize("typed", TYPED)
@pytest.mark.parametrize("column", ["problem", "answer"])
def test_one_backslash_in_json_stops(tmp_path, typed, column):
    path = write(tmp_path, column, ["\\sqrt{2}", "HERE"])
    path.write_text(path.read_text().replace("HERE", typed))
    with pytest.raises(InputError, match=f"row 2, column '{column}': .* one backslash.*double every backslash"):
        load_problems(path)


def test_an_escape_that_json_lacks_names_the_same_cure(tmp_path):
    (tmp_path / "p.jsonl").write_text(r'{"problem": "\sqrt{4}", "answer": 2}')
    with pytest.raises(InputError, match=r"line 1.*double every backslash"):
        load_problems(tmp_path / "p.jsonl")


@pytest.mark.parametrize("text", ["\alpha", "\vec{a}", "\x1bpsilon", "$a \to b$", "Put it in \boxed{}."])
def test_settings_are_checked_too(text):
    with pytest.raises(InputError, match=r"system_prompt: \\\w+ was written with one backslash"):
        refuse_control_characters(text, "system_prompt")
    with pytest.raises(InputError, match="one backslash"):
        load_problems(Dataset.from_list([{"problem": "?", "answer": 1}]), template=text + "{problem}")


def test_real_control_characters_pass(tmp_path):
    texts = ["if a:\n\text = 1\neq = 2", "See\neq. 3", "$$\ne(X)$$", "$5\ne.g. $6", "a\tan\top", "End\fNext", "a\r\nb"]
    with warnings.catch_warnings(action="error", category=ZVPWarning):
        assert load_problems(write(tmp_path, "problem", texts), template="raw")["prompt"][:] == texts


@pytest.mark.parametrize("written", [r"\u000crac{1}{2}", r"\\pi + \frac{1}{2}"])
def test_damage_is_refused_unless_it_is_to_be_mended_or_kept(tmp_path, written):
    (tmp_path / "p.jsonl").write_text(f'{{"problem": "x = {written}", "answer": 2, "note": [{{"a": "\\times"}}, 0.3]}}')
    with pytest.raises(InputError, match=r"row 1, column 'problem': \\frac .* set damaged_latex"):
        load_problems(tmp_path / "p.jsonl")
    kept, mended = (load_problems(tmp_path / "p.jsonl", template="raw", damaged_latex=x)[0] for x in ("keep", "mend"))
    assert "\frac" in kept["prompt"]
    assert (mended["prompt"], mended["note"]) == (kept["prompt"].replace("\f", r"\f"), [{"a": r"\times"}, 0.3])


def test_a_benchmark_with_a_short_name_is_mended(monkeypatch):
    data = Dataset.from_list([{"problem": "Find \frac{1}{2} of $\tan x$.", "answer": 2}])
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, split: data)
    assert load_problems("aime25", template="raw")[0]["prompt"] == r"Find \frac{1}{2} of $\tan x$."


def test_public_damage_is_mended(public_data):
    kept, mended = (load_problems(public_data / "aime25.jsonl", damaged_latex=x)["prompt"] for x in ("keep", "mend"))
    assert [row + 1 for row in range(30) if kept[row] != mended[row]] == [19, 20, 28]


@pytest.mark.parametrize("gold", ["2,5", "-0,75 kg", "1.234,5", "1,000", "x=2,5"])
def test_a_comma_in_a_semicolon_table_stops(tmp_path, gold):
    (tmp_path / "p.csv").write_text(f"problem;answer\na;(2,5)\nb;2, 5\nc;1,2,3\nd;{gold}\n")
    with pytest.raises(InputError, match=r"row 4, column 'answer'.*a decimal or a list"):
        load_problems(tmp_path / "p.csv")
    assert load_problems(tmp_path / "p.csv", math_answers=False)[3]["solution"] == gold


@pytest.mark.parametrize(
    ("text", "answer"), [('problem, answer\na, "b, c"\n', "b, c"), ("problem,answer\na, b\n", " b")]
)
def test_a_space_after_the_separator_is_as_in_the_header(tmp_path, text, answer):
    (tmp_path / "p.csv").write_text(text)
    assert load_problems(tmp_path / "p.csv", math_answers=False)[0]["solution"] == answer


def test_a_subset_of_mended_rows_keeps_its_values(tmp_path):
    data = load_problems(write(tmp_path, "extra", VALUES), max_problems=8, damaged_latex="mend")
    assert len(data) == 8 and all(row["extra"] in VALUES for row in data)
    alone = Dataset.from_dict({"problem": ["Find \frac12."]})
    assert (
        load_problems(alone, template="raw", math_answers=False, damaged_latex="mend")[0]["prompt"] == r"Find \frac12."
    )
