"""The model card."""

import html
import re
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCard

from trl_zvp.choices import METHODS, Method
from trl_zvp.store.files import stored_results
from trl_zvp.store.saved_models import fingerprint

_LOGGED_SCORE = re.compile(r"eval_(?:(.+)_)?((?:acc|pass)@\d+)")
_TITLES = {
    "2509.21880": "No Prompt Left Behind: Exploiting Zero-Variance Prompts in LLM Reinforcement Learning via "
    "Entropy-Guided Advantage Shaping",
    "2503.14476": "DAPO: An Open-Source LLM Reinforcement Learning System at Scale",
    "2506.02177": "Act Only When It Pays: Efficient Reinforcement Learning for LLM Reasoning via Selective Rollouts",
}
_CITATIONS = {
    "2509.21880": f"""@article{{le2025noprompt,
    title  = {{{{{_TITLES["2509.21880"]}}}}},
    author = {{Thanh-Long V. Le and Myeongho Jeon and Kim Vu and Viet Lai and Eunho Yang}},
    year   = 2025,
    eprint = {{arXiv:2509.21880}},
}}"""
}


def describe(method: Method) -> tuple[str, dict[str, Any] | None, list[str]]:
    """The method's name, the paper of its first part that has one, and its tags."""
    rule = Method(method.advantage_rule).parts[0].name
    extras = [part.name for part in method.parts if part.name and part.name != rule]
    extras += ["an advantage rule of its own"] * (len(method.parts) < len(method))
    name = (
        "GRESO" if method == METHODS["greso"] else " with ".join(filter(None, [rule or "GRPO", " and ".join(extras)]))
    )
    arxiv = next((part.arxiv for part in method.parts if part.arxiv), None)
    paper = arxiv and {"id": arxiv, "title": _TITLES.get(arxiv, f"arXiv {arxiv}"), "citation": _CITATIONS.get(arxiv)}
    return (
        name,
        paper or None,
        ["trl", "grpo", *(part.name.lower().replace(" ", "-") for part in method.parts if part.name)],
    )


def add_settings(run: Path, method: str, settings: dict[str, Any]) -> None:
    """List the method's settings in the card in `run`."""
    card = ModelCard.load(run / "README.md")
    rows = [[f"`{name}`", _as_text(value)] for name, value in settings.items() if value is not None]
    _set_section(card, f"{method} settings", _table(["setting", "value"], rows))
    card.save(run / "README.md")


def add_results(run: Path, logged: dict[str, Any], with_stored: bool) -> None:
    """Put evaluation results into the card in `run`, as `model-index` and as a table.

    Args:
        run: The folder with the model and its card.
        logged: Metrics from training. Their Acc@k and Pass@k are used.
        with_stored: Also use each `results.json` in `run` or one folder down that was made from these very weights.
    """
    card = ModelCard.load(run / "README.md")
    scores = {(r.dataset_name, r.metric_type): r.metric_value for r in card.data.eval_results or []}
    for name, value in logged.items():
        if match := _LOGGED_SCORE.fullmatch(name):
            scores[match[1] or "evaluation set", match[2]] = value
    if with_stored:
        scores |= _stored_scores(run)
    if not scores:
        return
    card.data.model_name = card.data.model_name or run.resolve().name
    card.data.eval_results = [
        EvalResult("text-generation", re.sub(r"[^\w./-]", "-", dataset), dataset, metric, value)
        for (dataset, metric), value in scores.items()
    ]
    rows = [[_as_text(dataset), metric, f"{value:.1%}"] for (dataset, metric), value in scores.items()]
    _set_section(card, "Evaluation", _table(["data", "metric", "value"], rows))
    card.save(run / "README.md")


def _stored_scores(run: Path) -> dict[tuple[str, str], float]:
    scores: dict[tuple[str, str], float] = {}
    weights = None
    for results in stored_results(run):
        weights = weights or fingerprint(str(run))
        if results["settings"]["weights"] == weights:
            k = results["settings"]["num_samples"]
            for name, benchmark in results["benchmarks"].items():
                scores |= {(name, metric): benchmark[metric] for metric in (f"acc@{k}", f"pass@{k}")}
    return scores


def _as_text(value: object) -> str:
    """Keep a user's name for a reward or data set from being read as Markdown or HTML."""
    text = html.escape(" ".join(str(value).split()), quote=False)
    return re.sub(r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"&#{ord(match[0])};", text)


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _set_section(card: ModelCard, title: str, body: str) -> None:
    """Replace the section with this title, or add it before TRL's list of versions."""
    text = re.sub(rf"^### {re.escape(title)}\n\n(?:\|.*\n)+\n?", "", card.text, flags=re.MULTILINE)
    before, anchor, after = text.partition("### Framework versions")
    card.text = f"{before.rstrip()}\n\n### {title}\n\n{body}\n\n{anchor}{after}"
