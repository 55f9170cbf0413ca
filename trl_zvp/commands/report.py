"""`trl-zvp report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trl_zvp.report.page import write_report


def report(runs: Sequence[str] = (), config: str | None = None, **options: Any) -> Path:
    """`write_report`, where a recipe stands for its `output_dir`."""
    if config:
        from trl_zvp.recipe import parse_recipe  # TRL takes seconds to import

        runs = [*runs, parse_recipe(["--config", config], "trl-zvp report", training=False).args.output_dir]
    return write_report(runs, **options)
