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

from datasets import Dataset
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from trl_zvp.data.images import has_images
from trl_zvp.data.overlap import parse_split, problem_keys
from trl_zvp.data.problems import Problems, read_problems
from trl_zvp.data.sources import hub_source
from trl_zvp.data.templates import TEMPLATES, Template, settle_template, template_fields
from trl_zvp.errors import InputError
from trl_zvp.evaluation.config import EvalConfig, PathOrName
from trl_zvp.generation.prompts import prompt_text
from trl_zvp.store.files import Record
from trl_zvp.store.loading import SavedModel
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
    has_images: bool

    @classmethod
    def of(cls, source: PathOrName, problems: Problems, data: Dataset, template: Template, task: Task) -> Self:
        """`data` is the `problems` under the `template`."""
        examples, keys = list(data), problem_keys(data, whole_rows=bool(task.of_role("environment_factory")))
        content: list[object] = [problems.rows, problems.problems, problems.solutions]
        reads_columns = task.reward_names != ["math_reward"] or task.settings.get("zvp_reward_threshold") is not None
        if has_images(data):
            content.append(problem_keys(data, whole_rows=True))
        elif reads_columns or template_fields(template) != ["problem"]:
            content.append(examples)
        firsts: dict[str, int] = {}
        same = {row: firsts.setdefault(key, row) for row, key in zip(problems.rows, keys, strict=True)}
        record = {
            "digest": hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest(),
            "size": len(examples),
            "source": str(Path(source).resolve()) if Path(source).exists() else os.fspath(source),
            "split": problems.split,
            "repeats": {str(row): first for row, first in same.items() if first != row},
        }
        return cls(os.fspath(source), problems.rows, examples, record, has_images(data))

    def _names(self) -> list[str]:
        """From the shortest to the whole path."""
        if not Path(self.source).exists():
            return [self.source]
        path = Path(self.source).resolve()
        parts = [*path.parts[1:-1], Path(self.source).stem if path.is_file() else path.name]
        return ["/".join(parts[-depth:]) for depth in range(1, min(len(parts), 3) + 1)] + [path.name, str(path)]


def read_benchmarks(
    config: EvalConfig, sources: list[PathOrName], reading: Record, task: Task, saved: SavedModel
) -> tuple[Task, list[Benchmark], PreTrainedTokenizerBase | ProcessorMixin]:
    """The task with the template in use, the problems, and what tokenises them."""
    given = config.prompt_template
    if not (given or config.system_prompt or config.keep_chat_template):
        ready = [benchmark for source in sources if (benchmark := _as_written(source, task, reading))]
        if len(ready) == len(sources):
            processor, _ = saved.processing_class(any(each.has_images for each in ready), config.chat_template)
            return replace(task, template=task.template or TEMPLATES["raw"]), ready, processor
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
    for source, problems in zip(sources, read, strict=True):
        _require_untrained(source, problems, task)
    images = any(problems.has_images for problems in read)
    processor, tokenizer = saved.processing_class(images, config.chat_template)
    as_chat = config.keep_chat_template or task.is_agent or images
    template = settle_template(template, tokenizer, task.is_math, config.system_prompt, as_chat, config.chat_template)
    benchmarks = [
        Benchmark.of(source, problems, problems.with_template(template), template, task)
        for source, problems in zip(sources, read, strict=True)
    ]
    return replace(task, template=template), benchmarks, processor


def _require_untrained(source: PathOrName, problems: Problems, task: Task) -> None:
    """Held-out problems are found anew in the training file. Once some are gone, trained ones would move up."""
    is_held_out = parse_split(problems.split)[1] and os.path.basename(source) == os.path.basename(task.data or "")
    if is_held_out and task.lowest_trained_key and max(problems.keys) >= task.lowest_trained_key:
        raise InputError(
            f"{source} no longer gives the problems that this run held out, so some may have been trained on. Restore "
            "the file, or give other problems with --benchmarks."
        )


def _as_written(source: PathOrName, task: Task, reading: Record) -> Benchmark | None:
    """A source with the columns of a script's training data, and prompts in the same form, needs no template."""
    with suppress(InputError, KeyError):
        if task.columns:
            problems = read_held_out(source, math_answers=task.is_math, template="{prompt}", **reading)
            data = problems.with_template("{prompt}")
            own = {f"original_{n}" if f"original_{n}" in data.column_names else n: n for n in task.columns}
            if len(own) == len(task.columns) and own.keys() <= set(data.column_names):
                data = data.select_columns(list(own)).rename_columns({a: b for a, b in own.items() if a != b})
                wording = re.split(r"\{[^{}]*\}", prompt_text(task.template or ""))
                if all(words in prompt_text(data[0]["prompt"]) for words in wording):
                    return Benchmark.of(source, problems, data, "{prompt}", task)
    return None


def by_name(benchmarks: Sequence[Benchmark], stored: dict[str, dict[str, object]]) -> dict[str, Benchmark]:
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
