"""`trl-zvp report`: one self-contained HTML page."""

import base64
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from trl_zvp.callbacks.curves import Logs, draw, legend
from trl_zvp.callbacks.diagnoses import DIAGNOSES
from trl_zvp.method.gains import show, show_interval
from trl_zvp.report import progress
from trl_zvp.report.evaluations import EvaluationRow, evaluation_rows
from trl_zvp.report.methods import by_method, held_out_scores, other_settings, verdicts
from trl_zvp.report.plots import HEADINGS, figures
from trl_zvp.report.rates import draw_rates
from trl_zvp.report.runs import Run, read_runs
from trl_zvp.report.verdicts import Comparison, sentences, table_rows
from trl_zvp.store.files import TUNING
from trl_zvp.store.folders import drafting, matching, owning

_templates = Environment(
    loader=PackageLoader("trl_zvp.report", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_templates.globals.update(
    show=show, interval=show_interval, progress=progress, other_settings=other_settings, headings=HEADINGS
)


def write_report(runs: Sequence[str | os.PathLike[str]], output_dir: str | os.PathLike[str] = "report") -> Path:
    """Write `report.html` and its plots as PNG files into `output_dir`, and return the page's path.

    Args:
        runs: Folders that training, `eval` or `compare` wrote. Runs that differ only in their seed count as one method.
        output_dir: Made if it is missing. An earlier report there is replaced, and no other file is.
    """
    html, images = _render(read_runs([Path(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]))
    folder = Path(output_dir)
    page, plots = folder / "report.html", [f"{name}.png" for name in HEADINGS]
    is_ours = page.is_file() and b"<title>trl-zvp report</title>" in page.read_bytes()
    with owning(folder, [] if is_ours else [page.name, *plots]), drafting(folder) as draft:
        (draft / page.name).write_text(html, encoding="utf-8", errors="replace")
        for name, image in images.items():
            (draft / f"{name}.png").write_bytes(image)
        for stale in matching(folder, plots):
            stale.unlink()
    return page


def _render(loaded: list[Run]) -> tuple[str, dict[str, bytes]]:
    """The page, and the images in it."""
    methods, trained, rows = by_method(loaded), [run for run in loaded if run.logs], evaluation_rows(loaded)
    tuning = next((each for run in loaded if "summary" in (each := TUNING.get(run.folder.parent))), None)
    comparison = None if tuning and len(methods) == 1 else verdicts(methods)
    panels = figures(loaded, comparison)
    curves = {label: [_curve(run, comparison) for run in runs] for label, runs in methods.items()}
    drawn = {"rates": draw_rates(tuning) if tuning else None} | {name: draw(curves, panels[name]) for name in panels}
    images = {name: image for name, image in drawn.items() if image}
    held_out = {run.name: held_out_scores(run, comparison) for run in trained}
    alarms = defaultdict(list)
    for run in trained:
        for name, update in run.notes.get("alarms", {}).items():
            finding = DIAGNOSES[name].finding if name in DIAGNOSES else ""
            alarms[name, finding].append(f"{run.name} at update {update}")
    html = _templates.get_template("page.html.jinja").render(
        runs=trained,
        first_seeds={label: runs[0] for label, runs in methods.items()},
        results=[] if tuning or comparison else _results(trained, rows),
        has_seeds=any(len(runs) > 1 for runs in methods.values()),
        held_out=held_out,
        sampled={how: [name for name in held_out if held_out[name][1] == how] for _, how in held_out.values() if how},
        skipping=any(log.get("skipped/frac_responses") for run in loaded for log in run.logs),
        tuning=tuning,
        sampling=comparison and comparison["sampling"],
        table=comparison and table_rows(comparison),
        sentences=list(sentences(comparison)) if comparison else [],
        alarms=alarms,
        images={name: base64.b64encode(image).decode() for name, image in images.items()},
        legend=legend(list(curves)),
        rewards=[panel.title for panel in panels["rewards"]],
        rows=rows,
    )
    return html, images


def _results(trained: list[Run], rows: list[EvaluationRow]) -> list[str]:
    """A sentence for each run: on its scores from training, or else on those from `eval`."""
    found = {run.name: result for run in trained if (result := progress.result(run))}
    if found:
        return [f"{name}: {result}" if len(trained) > 1 else result for name, result in found.items()]
    if not rows:
        return ["There is no held-out score. Run `trl-zvp eval --model_name_or_path RUN`, then this report again."]
    # The mean over the benchmarks comes last, where there is one.
    wanted = rows[-1].benchmark, rows[0].metric[0]
    baseline, *others = [row for row in rows if (row.benchmark, row.metric[0]) == wanted]
    return [row.sentence(baseline.run) for row in others or [baseline]]


def _curve(run: Run, comparison: Comparison | None) -> Logs:
    """With the score that `compare` took at the end."""
    if not comparison or run.score.get(comparison["metric"]) is None:
        return run.logs
    end = {"step": run.score["updates"], "rollouts": run.score["rollouts"], "score": run.score[comparison["metric"]]}
    return [*run.logs, end]


def token_html(sample: dict[str, Any]) -> str:
    """HTML for one of `trainer.token_samples()`, with each token coloured by its advantage."""
    return _templates.get_template("tokens.html.jinja").render(sample=sample)
