"""The problems of an evaluation, with their names and identities."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedTokenizerBase

from trl_zvp.data.problems import Problems, read_problems
from trl_zvp.data.sources import hub_source
from trl_zvp.data.templates import TEMPLATES, Template, settle_template, template_fields, text_of
from trl_zvp.errors import InputError
from trl_zvp.evaluation.config import EvalConfig, PathOrName
from trl_zvp.store.files import Record
from trl_zvp.task import Task

logger = logging.getLogger(__name__)

HELD_OUT_SPLITS = ("test", "validation", "train")
_LAYOUT_OPTIONS = ("problem_column", "answer_column", "config_name")


def read_held_out(source: PathOrName, **options: Any) -> Problems:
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
    rows: list[int]  # the problems' places in the source
    examples: list[dict[str, Any]]  # as a trainer's data set holds them
    record: dict[str, Any]

    @classmethod
    def of(
        cls,
        source: PathOrName,
        problems: Problems,
        template: Template,
        task: Task,
        examples: list[Record] | None = None,
    ) -> Self:
        examples = examples or list(problems.with_template(template))
        with_columns = task.reward_names != ["math_reward"] or task.settings.get("zvp_reward_threshold") is not None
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
            problems.rows,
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


def read_benchmarks(
    config: EvalConfig, sources: list[PathOrName], reading: Record, task: Task, tokenizer: PreTrainedTokenizerBase
) -> tuple[Task, list[Benchmark]]:
    """The task with the template in use, and the problems."""
    given = config.prompt_template
    if not (given or config.system_prompt or config.keep_chat_template):
        ready = [benchmark for source in sources if (benchmark := _as_written(source, task, reading))]
        if len(ready) == len(sources):
            return replace(task, template=task.template or TEMPLATES["raw"]), ready
    template = given or task.template
    if template and not (given or task.from_recipe) and "problem" not in template_fields(template):
        try:  # one that was worked out from a script's data may name columns that only that data has
            read_held_out(sources[0], math_answers=False, template=template, **reading)
        except InputError:
            template = None
    if not template and task.settings:
        logger.warning("The run has no prompt template for this data, so the default is used. See --prompt_template.")
    template = template or "auto"
    read = [read_held_out(source, math_answers=task.is_math, template=template, **reading) for source in sources]
    as_chat = config.keep_chat_template or task.is_agent
    template = settle_template(template, tokenizer, task.is_math, config.system_prompt, as_chat)
    benchmarks = [Benchmark.of(*pair, template, task) for pair in zip(sources, read, strict=True)]
    return replace(task, template=template), benchmarks


def _as_written(source: PathOrName, task: Task, reading: Record) -> Benchmark | None:
    """A source with the columns of a script's training data, and prompts in the same form, needs no template."""
    with suppress(InputError, KeyError):
        if task.columns:
            problems = read_held_out(source, math_answers=task.is_math, template="{prompt}", **reading)
            rows = problems.with_template("{prompt}")
            sources = {name: f"original_{name}" if f"original_{name}" in rows[0] else name for name in task.columns}
            examples = [{name: row[own] for name, own in sources.items()} for row in rows]
            wording = re.split(r"\{[^{}]*\}", text_of(task.template or ""))
            if len(set(sources.values())) == len(sources) and all(w in text_of(examples[0]["prompt"]) for w in wording):
                return Benchmark.of(source, problems, "{prompt}", task, examples)
    return None


def by_name(benchmarks: Sequence[Benchmark], stored: dict[str, dict[str, Any]]) -> dict[str, Benchmark]:
    """Give each the shortest name that no other source has, here or among those `stored` in the folder."""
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
