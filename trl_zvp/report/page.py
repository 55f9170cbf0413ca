"""`trl-zvp report`: one self-contained HTML page."""

import base64
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from trl_zvp.callbacks.curves import FIGURES, HELD_OUT, Panel, draw, legend
from trl_zvp.method.gains import show
from trl_zvp.report.comparison import compare
from trl_zvp.report.groups import group_runs, held_out_scores, other_settings, verdicts
from trl_zvp.report.rates import draw_rates
from trl_zvp.report.runs import Run, read_runs
from trl_zvp.report.verdicts import sentences, table_rows
from trl_zvp.store.files import TUNING
from trl_zvp.store.folders import drafting, matching, owning

_templates = Environment(
    loader=PackageLoader("trl_zvp.report", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)


def write_report(runs: Sequence[str | os.PathLike[str]], output_dir: str | os.PathLike[str] = "report") -> Path:
    """Write `report.html` and its plots as PNG files into `output_dir`, and return the page's path.

    Args:
        runs: Folders that training, `eval` or `compare` wrote. Runs that differ only in their seed count as one method.
        output_dir: Made if it is missing.
    """
    loaded = read_runs([Path(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)])
    folder = Path(output_dir)
    groups = group_runs(loaded)
    tuning = next((TUNING.read(r.folder.parent) for r in loaded if TUNING.exists(r.folder.parent)), {})
    tuning = tuning if "summary" in tuning else {}
    comparison = None if tuning and len(groups) == 1 else verdicts(groups)
    rewards = sorted(
        {m[1] for run in loaded for log in run.logs for name in log if (m := re.fullmatch("rewards/(.*)/mean", name))}
    )
    figures = {
        "rewards": [Panel(name, re.escape(f"rewards/{name}/mean")) for name in rewards] if len(rewards) > 1 else []
    }
    figures = {name: _with_start(panels, comparison) for name, panels in FIGURES.items()} | figures
    curves = {group.label: [_curve(run, comparison) for run in group.runs] for group in groups}
    drawn = {"rates": draw_rates(tuning) if tuning else None}
    drawn |= {name: draw(curves, panels) for name, panels in figures.items()}
    images = {name: image for name, image in drawn.items() if image}
    flagged = {group.label: other_settings(group.runs[0], groups[0].runs[0]) for group in groups}
    held_out = {run.name: held_out_scores(run, comparison) for run in loaded if run.logs}
    html = _templates.get_template("page.html.jinja").render(
        runs=[run for run in loaded if run.logs],
        groups=groups,
        has_seeds=any(len(group.runs) > 1 for group in groups),
        held_out=held_out,
        sampled={how: [name for name in held_out if held_out[name][1] == how] for _, how in held_out.values() if how},
        skipping=any(log.get("skipped/frac_responses") for run in loaded for log in run.logs),
        has_held_out=any(run.held_out() or run.score for run in loaded),
        tuning=tuning,
        show=show,
        sampling=comparison and comparison["sampling"],
        table=comparison and table_rows(comparison),
        sentences=list(sentences(comparison)) if comparison else [],
        flagged={label: changes for label, changes in flagged.items() if changes},
        images={name: base64.b64encode(image).decode() for name, image in images.items()},
        legend=legend(list(curves)),
        rewards=rewards,
        rows=compare(loaded),
    )
    page, plots = folder / "report.html", [f"{name}.png" for name in drawn]
    is_ours = page.is_file() and b"<title>trl-zvp report</title>" in page.read_bytes()
    with owning(folder, [] if is_ours else [page.name, *plots]), drafting(folder) as draft:
        (draft / page.name).write_text(html, encoding="utf-8", errors="replace")
        for name, image in images.items():
            (draft / f"{name}.png").write_bytes(image)
        for stale in matching(folder, plots):
            stale.unlink()
    return page


def _with_start(panels: list[Panel], comparison: dict[str, Any] | None) -> list[Panel]:
    """Each panel of held-out scores, in the comparison's own metric and with the starting model's score."""
    if not comparison or comparison["start"] is None:
        return panels
    own = HELD_OUT._replace(metric=f"score|{HELD_OUT.metric}")
    if comparison["metric"] == "reward":
        own = Panel("Held-out reward", "score")
    return [own._replace(x=p.x, start=comparison["start"]) if p.metric == HELD_OUT.metric else p for p in panels]


def _curve(run: Run, comparison: dict[str, Any] | None) -> list[dict[str, Any]]:
    """With the score that `compare` took at the end."""
    if not comparison or run.score.get(comparison["metric"]) is None:
        return run.logs
    end = {"step": run.score["updates"], "rollouts": run.score["rollouts"], "score": run.score[comparison["metric"]]}
    return [*run.logs, end]


def token_html(sample: dict[str, Any]) -> str:
    """HTML for one of `trainer.token_samples()`, with each token coloured by its advantage."""
    return _templates.get_template("tokens.html.jinja").render(sample=sample)
