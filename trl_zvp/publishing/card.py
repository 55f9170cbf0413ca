"""The model card."""

import html
import re
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCard

from trl_zvp.choices import METHODS, Method
from trl_zvp.store.files import stored_results
from trl_zvp.store.saved_models import fingerprint

Scores = dict[tuple[str, str], float]  # by data set and metric

_LOGGED_SCORE = re.compile(r"eval_(?:(.+)_)?((?:acc|pass)@\d+)")
_HUB_ID = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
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


def add_settings(card: ModelCard, method: str, settings: dict[str, Any]) -> None:
    """List the method's settings. Of a path, only the file's name is told."""
    rows = [[f"`{name}`", _as_text(Path(str(value)).name)] for name, value in settings.items() if value is not None]
    _set_section(card, f"{method} settings", _table(["setting", "value"], rows))


def logged_scores(logged: dict[str, Any]) -> Scores:
    """The Acc@k and Pass@k among metrics from training."""
    matches = ((_LOGGED_SCORE.fullmatch(name), value) for name, value in logged.items())
    return {(match[1] or "evaluation set", match[2]): value for match, value in matches if match}


def stored_scores(run: Path) -> Scores:
    """From each `results.json` in `run` or one folder down that was made from the very weights in `run`."""
    scores: Scores = {}
    weights = None
    for results in stored_results(run):
        weights = weights or fingerprint(str(run))
        if results["settings"]["weights"] == weights:
            k = results["settings"]["num_samples"]
            for name, values in results["benchmarks"].items():
                scores |= {(name, m): values[m] for m in (f"acc@{k}", f"pass@{k}", "reward") if m in values}
    return scores


def set_scores(card: ModelCard, scores: Scores) -> None:
    """Give the card these scores and no others, as `model-index` and as a table."""
    card.data["model_name"] = card.data.get("model_name") or "model"
    card.data["eval_results"] = [
        EvalResult("text-generation", _dataset_type(dataset), dataset, metric, value)
        for (dataset, metric), value in scores.items()
    ] or None
    rows = [
        [_as_text(data), name, format(value, ".3f" if name == "reward" else ".1%")]
        for (data, name), value in scores.items()
    ]
    _set_section(card, "Evaluation", _table(["data", "metric", "value"], rows) if rows else "")


def _dataset_type(name: str) -> str:
    """The Hub takes only what could be the id of a data set."""
    return name if _HUB_ID.fullmatch(name) else re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip("-.") or "custom"


def hub_id(name: str) -> str | None:
    """The model's id on the Hub, also from its folder in the Hub's cache. `None` for any other local path."""
    if cached := re.search(r"models--([\w.-]+)[\\/]snapshots[\\/]\w+", name):
        return cached[1].replace("--", "/")
    return name if _HUB_ID.fullmatch(name) and not Path(name).exists() else None


def address(card: ModelCard, repo_id: str | None, name: str) -> None:
    """Make the heading, the quick start and the base model true for where the card is going."""
    base = card.data.get("base_model")
    if isinstance(base, str):
        card.data["base_model"] = public = hub_id(base)
        card.data["tags"] = [tag for tag in card.data.get("tags") or [] if public == base or base not in tag]
    card.data["model_name"] = name
    replacements = {
        r"^# Model Card for (?s:.*?)(?=\n\n)": f"# Model Card for {_as_text(name)}",
        r'(?<=pipeline\("text-generation", model=)".*?"': f'"{repo_id or "path/to/this/folder"}"',
    }
    if not card.data.get("base_model"):
        replacements[r"(?<=fine-tuned version of )\[.*?\]\(https://huggingface.co/.*?\)"] = "a local model"
    for pattern, text in replacements.items():
        card.text = re.sub(pattern, text.replace("\\", "\\\\"), card.text, count=1, flags=re.MULTILINE)


def _as_text(value: object) -> str:
    """Keep a user's name for a reward or data set from being read as Markdown or HTML."""
    text = html.escape(" ".join(str(value).split()), quote=False)
    return re.sub(r"[\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"&#{ord(match[0])};", text)


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _set_section(card: ModelCard, title: str, body: str) -> None:
    """Replace or remove the section with this title, or add it before TRL's list of versions."""
    text = re.sub(rf"^### {re.escape(title)}\n\n(?:\|.*\n)+\n?", "", card.text, flags=re.MULTILINE)
    before, anchor, after = text.partition("### Framework versions")
    card.text = f"{before.rstrip()}\n\n### {title}\n\n{body}\n\n{anchor}{after}" if body else text
