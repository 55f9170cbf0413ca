"""`trl-zvp report`."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from trl_zvp.recipe import parse_recipe
from trl_zvp.report.page import write_report
from trl_zvp.report.progress import total_gain
from trl_zvp.report.runs import read_runs
from trl_zvp.store.saved_models import weight_files


def report(runs: Sequence[str] = (), config: str | None = None, output_dir: str = "report") -> None:
    """`write_report`, where a recipe stands for its `output_dir`."""
    if config:
        runs = [*runs, parse_recipe(["--config", config], "trl-zvp report", training=False).args.output_dir]
    print(f"Wrote {write_report(runs, output_dir)}. Open it in a browser.")
    print(f"Next: trl-zvp {shlex.join(_next_command(runs, config or 'RECIPE.yaml'))}")


def _next_command(folders: Sequence[str], config: str) -> list[str]:
    trained = [run for run in read_runs([Path(folder) for folder in folders]) if run.logs or run.score]
    if not trained:
        return ["train", "--config", config]
    if len(trained) > 1:  # the page says which is best
        return ["push", "RUN", "--hub_model_id", "USER/NAME"]
    (run,) = trained
    folder = str(run.folder.relative_to(Path.cwd()) if run.folder.is_relative_to(Path.cwd()) else run.folder)
    if not weight_files(run.folder):  # it was interrupted
        return ["train", "--config", config]
    if (gain := total_gain(run)) and gain.low <= 0:
        return ["tune", "--config", config, "--hours", "1"]
    if not (run.held_out() or run.evaluations or run.score):
        return ["eval", "--model_name_or_path", folder]
    if any(file.name.startswith("adapter") for file in weight_files(run.folder)):
        return ["export", folder, "--output_dir", f"{folder}-merged"]
    return ["push", folder, "--hub_model_id", "USER/NAME"]
