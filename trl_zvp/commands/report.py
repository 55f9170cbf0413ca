"""`trl-zvp report`."""

from collections.abc import Sequence
from pathlib import Path

from trl_zvp.publishing.hub import next_for_model
from trl_zvp.recipe import parse_recipe
from trl_zvp.redaction import next_command
from trl_zvp.report.page import write_report
from trl_zvp.report.progress import total_gain
from trl_zvp.report.runs import Run, read_runs
from trl_zvp.store.saved_models import weight_files


def report(runs: Sequence[str] = (), config: str | None = None, output_dir: str = "report") -> None:
    """`write_report`, where a recipe stands for its `output_dir`."""
    if config:
        runs = [*runs, parse_recipe(["--config", config], "trl-zvp report", training=False).args.output_dir]
    print(f"Wrote {write_report(runs, output_dir)}. Open it in a browser.")
    print(_next_step(read_runs([Path(run) for run in runs]), config or "RECIPE.yaml"))


def _next_step(runs: list[Run], config: str) -> str:
    trained = [run for run in runs if run.logs or run.score]
    if len(trained) > 1:
        return "Next, for the run that did best: trl-zvp push RUN --hub_model_id USER/NAME"
    if not trained or not weight_files(trained[0].folder):  # only evaluated, or interrupted
        return next_command("train", "--config", config)
    (run,) = trained
    folder = run.folder.relative_to(Path.cwd()) if run.folder.is_relative_to(Path.cwd()) else run.folder
    if (gain := total_gain(run)) and gain.low <= 0:
        return next_command("tune", "--config", config, "--hours", 1)
    if not (run.held_out() or run.evaluations or run.score):
        return next_command("eval", "--model_name_or_path", folder)
    return next_for_model(folder)
