"""`trl-zvp report`: one self-contained HTML page."""

import base64
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from trl_zvp.callbacks.curves import FIGURES, draw
from trl_zvp.report.comparison import compare
from trl_zvp.report.runs import read_runs

_templates = Environment(
    loader=PackageLoader("trl_zvp.report", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)


def write_report(runs: Sequence[str | os.PathLike[str]], output_dir: str | os.PathLike[str] = "report") -> Path:
    """Write `report.html` and its plots as PNG files into `output_dir`, and return the page's path.

    Args:
        runs: Folders that training or `trl-zvp eval` wrote.
        output_dir: Made if it is missing.
    """
    loaded = read_runs([Path(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)])
    folder = Path(output_dir)
    folder.mkdir(parents=True, exist_ok=True)
    images = {}
    for name, panels in FIGURES.items():
        if image := draw({run.name: run.logs for run in loaded}, panels):
            (folder / f"{name}.png").write_bytes(image)
            images[name] = base64.b64encode(image).decode()
    html = _templates.get_template("page.html.jinja").render(runs=loaded, images=images, rows=compare(loaded))
    (folder / "report.html").write_text(html, encoding="utf-8", errors="replace")
    return folder / "report.html"


def token_html(sample: dict[str, Any]) -> str:
    """HTML for one of `trainer.token_samples()`, with each token coloured by its advantage."""
    return _templates.get_template("tokens.html.jinja").render(sample=sample)
