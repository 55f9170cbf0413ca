"""The model card."""

import html
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, metadata_load

from trl_zvp.choices import METHODS, Method
from trl_zvp.store.files import CARD
from trl_zvp.store.saved_models import model_file

NO_REPOSITORY = "path/to/this/folder"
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
    if len(method.parts) < len(method):
        extras.append("an advantage rule of its own")
    name = rule or "GRPO"
    if method == METHODS["greso"]:
        name = "GRESO"
    elif extras:
        name += f" with {' and '.join(extras)}"
    paper = None
    if arxiv := next((part.arxiv for part in method.parts if part.arxiv), None):
        paper = {"id": arxiv, "title": _TITLES.get(arxiv, f"arXiv {arxiv}"), "citation": _CITATIONS.get(arxiv)}
    return name, paper, ["trl", "grpo", *(part.name.lower().replace(" ", "-") for part in method.parts if part.name)]


def blank() -> ModelCard:
    return ModelCard("---\ntags: []\n---\n# Model Card for model\n\n")


def is_empty_form(card: ModelCard) -> bool:
    """Whether it is the empty form that PEFT leaves."""
    return card.text.count("[More Information Needed]") > 10


def is_foreign(folder: Path) -> bool:
    """Whether the folder has a README.md that no trainer wrote."""
    if CARD.exists(folder) or not (folder / "README.md").is_file():
        return False
    text = (folder / "README.md").read_text(encoding="utf-8", errors="replace")
    return "generated_from_trainer" not in text and "[More Information Needed]" not in text


def licence_of(model: str, revision: str | None) -> dict[str, object]:
    """What the card of a local or Hub model says of its licence."""
    with suppress(Exception):  # the Hub may be out of reach, and a card may hold anything
        metadata = metadata_load(model_file(model, "README.md", revision) or "") or {}
        return {key: metadata[key] for key in ("license", "license_name", "license_link") if metadata.get(key)}
    return {}


def add_training(card: ModelCard, facts: Mapping[str, str], method: str, settings: Mapping[str, object]) -> None:
    """List the facts of the run, and the method's settings. Of a path, only the file's name is told."""
    set_section(card, "### Training", table(["what", "value"], [[k, escaped(v)] for k, v in facts.items()]))
    rows = [[f"`{name}`", escaped(Path(str(value)).name)] for name, value in settings.items() if value is not None]
    set_section(card, f"### {method} settings", table(["setting", "value"], rows))


def dataset_type(name: str) -> str:
    """The Hub takes only what could be the id of a data set."""
    return name if _HUB_ID.fullmatch(name) else re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip("-.") or "custom"


def hub_id(name: str) -> str | None:
    """The model's id on the Hub, also from its folder in the Hub's cache. `None` for any other local path."""
    if cached := re.search(r"models--([\w.-]+)[\\/]snapshots[\\/]\w+", name):
        return cached[1].replace("--", "/")
    return name if _HUB_ID.fullmatch(name) and not Path(name).exists() else None


def address(card: ModelCard, repo_id: str | None, name: str) -> None:
    """Make the heading, the quick start and the base model true for where the card is going."""
    card.data.pop("licence")  # TRL fills it with a placeholder, and the Hub reads "license"
    base = card.data.get("base_model")
    if isinstance(base, str):
        card.data["base_model"] = public = hub_id(base)
        card.data["tags"] = [tag for tag in card.data.get("tags") or [] if public == base or base not in tag]
    card.data["model_name"] = name
    replacements = {
        r"^# Model Card for (?s:.*?)(?=\n\n)": f"# Model Card for {escaped(name)}",
        # The quick start of our card, or TRL's in one from an earlier release.
        r'(?:(?<=^name = )|(?<=pipeline\("text-generation", model=))".*?"': f'"{repo_id or NO_REPOSITORY}"',
    }
    if not card.data.get("base_model"):
        replacements[r"(?<=fine-tuned version of )\[.*?\]\(https://huggingface.co/.*?\)"] = "a local model"
    for pattern, text in replacements.items():
        card.text = re.sub(pattern, text.replace("\\", "\\\\"), card.text, count=1, flags=re.MULTILINE)


def escaped(value: object) -> str:
    """Keep a user's name for a reward or data set from being read as Markdown or HTML."""
    text = html.escape(" ".join(str(value).split()), quote=False)
    return re.sub(r"[\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"&#{ord(match[0])};", text)


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def set_section(card: ModelCard, heading: str, body: str, before: str = "### Framework versions") -> None:
    """Replace or remove the section with this heading, or add it above the heading that starts with `before`."""
    section = f"{heading}\n\n{body}\n\n" if body else ""
    found = re.search(rf"^{re.escape(heading)}\n(?s:.*?)(?=^#+ |\Z)", card.text, flags=re.MULTILINE)
    found = found or re.search(rf"^(?={re.escape(before)})|\Z", card.text, flags=re.MULTILINE)
    assert found
    card.text = f"{card.text[: found.start()].rstrip()}\n\n{section}{card.text[found.end() :]}"
