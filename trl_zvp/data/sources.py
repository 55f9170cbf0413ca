"""Open a file, a saved data set or a Hub data set."""

import re
from collections.abc import Sequence
from pathlib import Path

import datasets
from datasets import Dataset, DatasetDict

from trl_zvp.data.files import FORMATS, OpenedSource, read_file
from trl_zvp.errors import InputError

ORIGINAL_DAPO = "BytedTsinghua-SIA/DAPO-Math-17k"
SHORT_NAMES = {
    "math": ("DigitalLearningGmbH/MATH-lighteval", ["train", "test"]),
    "dapo-math-17k": ("open-r1/DAPO-Math-17k-Processed", ["train"]),
    "dapo-math-17k-original": (ORIGINAL_DAPO, ["train"]),
    "numinamath-cot": ("AI-MO/NuminaMath-CoT", ["train", "test"]),
    "minerva": ("math-ai/minervamath", ["test"]),
    "amc23": ("math-ai/amc23", ["test"]),
    "math500": ("HuggingFaceH4/MATH-500", ["test"]),
    "aime24": ("HuggingFaceH4/aime_2024", ["train"]),
    "aime25": ("math-ai/aime25", ["test"]),
    "olympiadbench": ("math-ai/olympiadbench", ["test"]),
}


def hub_source(source: str) -> tuple[str, list[str]] | None:
    """A short name's id and splits. A local file of that name comes first; a folder only if it is a saved data set."""
    return None if Path(source).is_file() or _is_saved(Path(source)) else SHORT_NAMES.get(source.lower())


def open_source(
    source: str, split: str | None, default_splits: Sequence[str], config: str | None, wanted: Sequence[str]
) -> OpenedSource:
    path = Path(source).expanduser()
    try:
        if known := hub_source(source):
            split = split or _default_split(known[1], default_splits)
            return OpenedSource(datasets.load_dataset(known[0], config, split=split), split)
        if path.is_file() and split not in (None, "train"):
            raise InputError(f"{source} is one file, so it has no split {split!r}. Name that split's own file.")
        if path.is_file():
            return read_file(path, wanted)
        if _is_saved(path):
            return _one_split(datasets.load_from_disk(str(path)), split, default_splits, source)
        is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not path.parent.is_dir()
        if path.is_dir() or (is_hub_id and path.suffix.lower() not in FORMATS):
            return _one_split(datasets.load_dataset(source, config, split=split), split, default_splits, source)
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError(f"{source} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except Exception as error:  # datasets passes on whatever Arrow, pandas or the network raised
        raise InputError(f"Can't read {source}: {str(error.__cause__ or error).strip()}") from error
    raise InputError(
        f"{source}: no such file. Give a file ({', '.join(FORMATS)}), a saved data set, a Hub id, or one of: "
        f"{', '.join(SHORT_NAMES)}."
    )


def _is_saved(path: Path) -> bool:
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def _default_split(splits: Sequence[str], preferred: Sequence[str]) -> str:
    return splits[0] if len(splits) == 1 else next((name for name in preferred if name in splits), preferred[0])


def _one_split(
    data: Dataset | DatasetDict, split: str | None, default_splits: Sequence[str], source: str
) -> OpenedSource:
    if isinstance(data, Dataset):
        return OpenedSource(data, str(data.split) if data.split else split)
    splits = [str(name) for name in data]
    split = split or _default_split(splits, default_splits)
    if split not in splits:
        raise InputError(f"{source} has no split {split!r}. Its splits are: {', '.join(splits)}.")
    return OpenedSource(data[split], split)
