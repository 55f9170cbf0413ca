"""Files as people save them give the clean file's result, or an error that names the cause."""

import json

import datasets
import pytest
from datasets import Dataset, DatasetDict

from trl_zvp import InputError, load_problems

PROBLEMS = ['Half of {x}, or "\\frac{x}{2}"?', "Two\nlines; é", "Padded?", "Big?", "Sodium?", "When?", "Exact?"]
ANSWERS = ["1/2", "3, 5", "025", "1e5", "NA", "2024-01-02", "0.10"]
ROWS = [{"problem": problem, "answer": answer} for problem, answer in zip(PROBLEMS, ANSWERS, strict=True)]


def table(separator=",", header=("problem", "answer")):
    quoted = [
        ['"' + cell.replace('"', '""') + '"' if not cell.isalnum() else cell for cell in r.values()] for r in ROWS
    ]
    return "".join(separator.join(row) + "\n" for row in [header, *quoted])


JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "clean.csv": table(),
    "tabs.tsv": table("\t"),
    "semicolons.csv": table(";"),
    "excel.CSV": "\ufeff" + table().replace("\n", "\r\n"),
    "hint.csv": "sep=;\n" + table(";"),
    "title.csv": "My problems, week 3\n\n" + table(),
    "padded title.csv": "Problem,\n,\n" + table(),
    "empty rows.csv": "\n" + table().replace("025\n", "025\n\n,\n") + ",\n\n",
    "names.csv": table(header=(" Question ", "Final Answer")),
    "[glob]*.csv": table(),
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n").rstrip(),
    "array.json": json.dumps(ROWS, indent=2),
    "lines.json": JSONL,
}


def read(source, **options):
    data = load_problems(source, template="raw", **options)
    return list(data["prompt"]), list(data["solution"])


@pytest.mark.parametrize("name", SAVED)
def test_text_files(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    assert read(tmp_path / name) == (PROBLEMS, ANSWERS)


def test_parquet_and_saved_data_sets(tmp_path):
    data = Dataset.from_list(ROWS)
    data.to_parquet(tmp_path / "p.parquet")
    data.save_to_disk(tmp_path / "one")
    DatasetDict(train=data, test=data.select([2])).save_to_disk(tmp_path / "two")
    assert [read(tmp_path / name) for name in ("p.parquet", "one", "two")] == [(PROBLEMS, ANSWERS)] * 3
    assert read(tmp_path / "two", split="test")[1] == ["025"]
    with pytest.raises(InputError, match="Its splits are: train, test"):
        read(tmp_path / "two", split="validation")


def test_json_numbers_beside_text(tmp_path):
    answers = ['"025"', "7", "0.123456789012345", "123456789012345678901234567890"]
    (tmp_path / "p.jsonl").write_text("".join(f'{{"problem": "?", "answer": {answer}}}\n' for answer in answers))
    assert read(tmp_path / "p.jsonl")[1] == [answer.strip('"') for answer in answers]


def test_one_column_whose_cells_hold_separators(tmp_path):
    (tmp_path / "p.csv").write_text('prompt\nHum; then sing\n"Stop, and go"\n')
    data = load_problems(tmp_path / "p.csv", template="raw", math_answers=False)
    assert data["prompt"][:] == ["Hum; then sing", "Stop, and go"]


def test_an_edited_file_is_read_again(tmp_path):
    for answer in "12":
        (tmp_path / "p.csv").write_text(f"problem,answer\n?,{answer}\n")
        assert read(tmp_path / "p.csv")[1] == [answer]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("missing.csv", None, "no such file"),
        ("empty.jsonl", b"", "is empty"),
        ("blank.csv", b"\n\n", "is empty"),
        ("none.json", b"[]", "no rows"),
        ("header.csv", b"problem,answer\n", r"no rows.*\['problem', 'answer'\]"),
        ("columns.csv", b"task,result\na,1\n", r"no problem column.*\['task', 'result'\]"),
        ("two.csv", b"problem,answer,Answer\na,1,2\n", "several columns could hold the answer"),
        ("long.csv", b"problem,answer\na,1\nb,1,000\n", "line 3: it has 3 cells"),
        ("short.csv", b"problem,answer\na,1\nb\n", "line 3: it has 1 cells"),
        ("quote.csv", b'problem,answer\n"a,1\nb,2\n', "line 2"),
        ("joined.csv", b"problem,answer\na,1\nproblem,answer\nb,2\n", "header is repeated"),
        ("gap.csv", b"problem,answer\na,1\n,2\n", "row 2: column 'problem' is empty"),
        ("latin.csv", "problem,answer\né,1\n".encode("cp1252"), "not UTF-8"),
        ("broken.jsonl", b'{"problem": "a", "answer": 1}\n{"problem": "b", "ans\n', r"line 2.*\['problem', 'answer'\]"),
        ("values.json", b'["a", "b"]', "row 1: expected an object"),
        ("golds.csv", b"problem,answer\na,?\nb,\n", "none of the 2 gold answers"),
        ("sheet.xlsx", b"PK", r"can't read \.xlsx"),
        ("cut.parquet", b"PAR1", "Can't read"),
    ],
)
def test_errors_name_the_file_and_the_cause(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause) as error:
        load_problems(tmp_path / name)
    assert name in str(error.value)


@pytest.mark.parametrize(
    ("name", "asked", "rows"),
    [
        ("MATH500", ("HuggingFaceH4/MATH-500", "test"), 3),
        ("someone/problems", ("someone/problems", None), 3),
        ("dapo-math-17k", ("open-r1/DAPO-Math-17k-Processed", "train"), 3),
        ("dapo-math-17k-original", ("BytedTsinghua-SIA/DAPO-Math-17k", "train"), 2),
        ("BytedTsinghua-SIA/DAPO-Math-17k", ("BytedTsinghua-SIA/DAPO-Math-17k", None), 2),
    ],
)
def test_hub_ids_and_short_names(monkeypatch, name, asked, rows):
    calls, data = [], Dataset.from_list([ROWS[0], ROWS[1], ROWS[0]])
    monkeypatch.setattr(datasets, "load_dataset", lambda path, _, split: calls.append((path, split)) or data)
    assert len(load_problems(name)) == rows
    assert calls == [asked]


def test_a_line_of_absurd_length_is_refused(tmp_path):
    (tmp_path / "p.csv").write_text(f"problem,answer\n{'1' * 20_000_000},1\n")
    with pytest.raises(InputError, match="line 2 has 20,000,003 characters"):
        load_problems(tmp_path / "p.csv")
