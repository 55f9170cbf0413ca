"""The model card, and publishing on the Hugging Face Hub."""

import html
import re
from pathlib import Path
from typing import Any, Self

from huggingface_hub import EvalResult, HfApi, ModelCard, get_token

from trl_zvp.errors import InputError
from trl_zvp.records import stored_results
from trl_zvp.saved_models import fingerprint

_LOGGED_SCORE = re.compile(r"eval_(?:(.+)_)?((?:acc|pass)@\d+)")


def require_token(token: str | None) -> None:
    """Raise unless a token is given, or the Hub client has one."""
    if not (token or get_token()):
        raise InputError("Pushing to the Hub needs a token with write access. Run `hf auth login`, or set HF_TOKEN.")


class _Secret(str):
    """A token that is pickled as `None`, and copied as itself."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: object) -> Self:
        return self


def keep_tokens_out_of_pickles(args: Any) -> None:
    """The Trainer pickles its arguments into `training_args.bin`, and uploads that file."""
    if args.hub_token:
        args.hub_token = _Secret(args.hub_token)
    if isinstance((args.model_init_kwargs or {}).get("token"), str):
        args.model_init_kwargs["token"] = _Secret(args.model_init_kwargs["token"])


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


def push_run(run: str | Path, hub_model_id: str, *, private: bool | None = None, token: str | None = None) -> str:
    """Publish the model or adapter saved in the folder `run`, with its evaluation results. Returns the commit's URL."""
    run = Path(run)
    if not (run / "README.md").is_file() or not any(run.glob("*.safetensors")):
        raise InputError(f"{run} lacks a model or its card. `trl-zvp train` and `trainer.save_model()` write both.")
    require_token(token)
    add_results(run, {}, with_stored=True)
    api = HfApi(token=token)
    repo_id = api.create_repo(hub_model_id, private=private, exist_ok=True).repo_id
    return api.upload_folder(repo_id=repo_id, folder_path=run, ignore_patterns=["_*", "checkpoint-*"]).commit_url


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
