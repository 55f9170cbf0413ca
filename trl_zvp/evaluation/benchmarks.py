"""The problems of an evaluation, with their names and identities."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl_zvp.data.problems import Problems, read_problems
from trl_zvp.data.sources import hub_source
from trl_zvp.data.templates import Template, template_fields
from trl_zvp.errors import InputError

logger = logging.getLogger(__name__)

Source = str | os.PathLike[str]
HELD_OUT_SPLITS = ("test", "validation", "train")
_LAYOUT_OPTIONS = ("problem_column", "answer_column", "config_name")


def read_held_out(source: Source, **options: Any) -> Problems:
    """A benchmark with a short name has its own layout."""
    if hub_source(os.fspath(source)):
        options = {name: value for name, value in options.items() if name not in _LAYOUT_OPTIONS}
    problems = read_problems(source, default_splits=HELD_OUT_SPLITS, **options)
    if problems.split:
        logger.info("%s: scoring the split %r.", source, problems.split)
    return problems


@dataclass
class Benchmark:
    """`record` tells whether samples in a folder came from these very problems."""

    source: str
    problems: Problems
    examples: list[dict[str, Any]]  # as a trainer's data set holds them
    record: dict[str, Any]

    @classmethod
    def of(cls, source: Source, problems: Problems, template: Template, with_columns: bool) -> "Benchmark":
        """`with_columns` says that the rewards may read any column."""
        examples = list(problems.with_template(template))
        content: list[Any] = [problems.rows, problems.problems, problems.solutions]
        if with_columns or template_fields(template) != ["problem"]:
            content.append(examples)
        record = {
            "digest": hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest(),
            "size": len(examples),
        }
        firsts: dict[str, int] = {}
        keys = (repr([example["prompt"], example.get("solution")]) for example in examples)
        repeats = {
            str(row): first
            for row, key in zip(problems.rows, keys, strict=True)
            if (first := firsts.setdefault(key, row)) != row
        }
        place = str(Path(source).resolve()) if Path(source).exists() else os.fspath(source)
        return cls(
            os.fspath(source),
            problems,
            examples,
            record | {"source": place, "split": problems.split, "repeats": repeats},
        )

    def _names(self) -> list[str]:
        """From the shortest to the whole path."""
        if not Path(self.source).exists():
            return [self.source]
        path = Path(self.source).resolve()
        parts = [*path.parts[1:-1], Path(self.source).stem if path.is_file() else path.name]
        return ["/".join(parts[-depth:]) for depth in range(1, min(len(parts), 3) + 1)] + [path.name, str(path)]


def by_name(benchmarks: Sequence[Benchmark], stored: dict[str, dict[str, Any]]) -> dict[str, Benchmark]:
    """Give each the shortest name that no other source has, here or among those `stored` in the folder."""
    if not benchmarks:
        raise InputError("Name at least one benchmark.")
    named = {}
    for benchmark in benchmarks:
        own = benchmark.record
        taken = {name for other in benchmarks if other.record["source"] != own["source"] for name in other._names()}
        taken |= {
            name
            for name, r in stored.items()
            if r.get("source", own["source"]) != own["source"] and r["digest"] != own["digest"]
        }
        earlier = (name for name, record in stored.items() if record.get("source") == own["source"])
        named[next(earlier, None) or next(name for name in benchmark._names() if name not in taken)] = benchmark
    return named
