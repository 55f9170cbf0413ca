"""The scores that belong to a folder's weights, each with its sampling settings and the starting model's score."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import EvalResult, ModelCard

from trl_zvp.publishing import card
from trl_zvp.store.files import CARD, RESULTS, Record, stored_results
from trl_zvp.store.sample_log import START_FOLDER, evaluation_settings
from trl_zvp.store.sampling import Sampling
from trl_zvp.store.saved_models import weights_digest

_LOGGED = re.compile(r"eval_(?:(.+)_)?((?:acc|pass)@\d+|mean_reward)")


class Score(NamedTuple):
    data: str
    metric: str
    value: float
    sampling: str = "not recorded"
    start: float | None = None
    note: str = ""


def logged(history: list[Record], update: int, sampling: Sampling) -> list[Score]:
    """The held-out scores that training logged after so many updates."""
    now, start = ({k: v for log in history if log["step"] == step for k, v in log.items()} for step in (update, 0))
    found = [(match, value) for name, value in now.items() if (match := _LOGGED.fullmatch(name))]
    graded = {match[1] for match, _ in found if match[2] == "mean_reward"}  # no accuracy describes these
    return [
        Score(m[1] or "evaluation set", m[2].removeprefix("mean_"), value, str(sampling), start.get(m[0]))
        for m, value in found
        if (m[1] in graded) == (m[2] == "mean_reward")
    ]


def evaluated(run: Path) -> list[Score]:
    """From each `results.json` in `run` or one folder down that was made from the very weights in `run`."""
    everything, scores = list(stored_results(run)), []
    weights = weights_digest(str(run)) if everything else None
    start = RESULTS.read(run / START_FOLDER) if RESULTS.exists(run / START_FOLDER) else None
    for results in (each for each in everything if each["settings"]["weights"] == weights):
        sampling = Sampling.of(results["settings"])
        before = _by_problems(start) if start and evaluation_settings(start) == evaluation_settings(results) else {}
        for name, values in results["benchmarks"].items():
            own = before.get(results["details"][name]["digest"], {})
            metrics = (
                m for m in (f"acc@{sampling.num_samples}", f"pass@{sampling.num_samples}", "reward") if m in values
            )
            scores += [Score(name, metric, values[metric], str(sampling), own.get(metric)) for metric in metrics]
    return scores


def _by_problems(results: Record) -> dict[str, Any]:
    return {details["digest"]: results["benchmarks"][name] for name, details in results["details"].items()}


def of_folder(run: Path) -> list[Score]:
    """Those on its card, unless something has replaced the weights since, and those of `trl-zvp eval`."""
    record, written = CARD.read(run) if CARD.exists(run) else None, []
    if record is None or record["weights"] == weights_digest(str(run)):
        listed = ModelCard.load(run / "README.md").data.eval_results if (run / "README.md").is_file() else None
        earlier = [[each.dataset_name, each.metric_type, each.metric_value] for each in listed or []]
        written = [Score(*score) for score in (record or {}).get("scores", earlier)]
    fresh = evaluated(run)
    # An evaluation of these very files takes the place of what the card had from it, or from before a merge.
    again = {
        (s.data, s.metric, sampling) for s in fresh for sampling in (s.sampling, Score._field_defaults["sampling"])
    }
    return [score for score in written if (score.data, score.metric, score.sampling) not in again] + fresh


def show(model_card: ModelCard, scores: list[Score]) -> None:
    """Give the card these scores and no others, as `model-index` and as a table."""

    def shown(score: Score, value: float | None) -> str:
        return "not measured" if value is None else format(value, ".3f" if score.metric == "reward" else ".1%")

    model_card.data["model_name"] = model_card.data.get("model_name") or "model"
    results = [
        EvalResult("text-generation", card.dataset_type(s.data), s.data, s.metric, s.value, metric_config=s.sampling)
        for s in scores
    ]
    model_card.data["eval_results"] = results or None
    rows = [
        [
            card.as_text(s.data),
            f"{s.metric}\N{DAGGER}" if s.note else s.metric,
            shown(s, s.value),
            shown(s, s.start),
            card.as_text(s.sampling),
        ]
        for s in scores
    ]
    notes = "".join(f"\n\n\N{DAGGER} {note}" for note in dict.fromkeys(s.note for s in scores) if note)
    header = ["data", "metric", "this model", "starting model", "sampling"]
    card.set_section(model_card, "### Evaluation", card.table(header, rows) + notes if rows else "")


def publish(model_card: ModelCard, folder: Path, scores: list[Score]) -> None:
    """Save the card in `folder`, and note which weights its scores belong to."""
    show(model_card, scores)
    model_card.save(folder / "README.md")
    CARD.write(folder, {"weights": weights_digest(str(folder)) if scores else None, "scores": scores})
