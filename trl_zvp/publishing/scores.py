"""The scores that belong to a folder's weights, each with its sampling settings and the starting model's score."""

import re
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import EvalResult, ModelCard

from trl_zvp.method.gains import show
from trl_zvp.publishing import card
from trl_zvp.store import upgrades
from trl_zvp.store.files import CARD, RESULTS, Record, stored_results
from trl_zvp.store.sample_log import START_FOLDER, evaluation_settings
from trl_zvp.store.sampling import Sampling
from trl_zvp.store.saved_models import weights_digest

_LOGGED = re.compile(r"eval_(?:(.+)_)?((?:acc|pass)@\d+|mean_reward)")
_UNKNOWN = "not recorded"


class Score(NamedTuple):
    data: str
    metric: str
    value: float
    sampling: str = _UNKNOWN
    start: float | None = None
    note: str = ""


def logged(history: list[Record], update: int, sampling: str) -> list[Score]:
    """The held-out scores that training logged after so many updates."""
    now, start = ({k: v for log in history if log["step"] == step for k, v in log.items()} for step in (update, 0))
    found = [(match, value) for name, value in now.items() if (match := _LOGGED.fullmatch(name))]
    graded = {match[1] for match, _ in found if match[2] == "mean_reward"}  # no accuracy describes these
    return [
        Score(m[1] or "evaluation set", m[2].removeprefix("mean_"), value, sampling, start.get(m[0]))
        for m, value in found
        if (m[1] in graded) == (m[2] == "mean_reward")
    ]


def evaluated(run: Path) -> list[Score]:
    """From each `results.json` in `run` or one folder down that was made from the very weights in `run`."""
    everything, scores = list(stored_results(run)), []
    weights = weights_digest(run) if everything else None
    start = RESULTS.get(run / START_FOLDER)
    for results in (each for each in everything if each["settings"]["weights"] == weights):
        sampling, before = Sampling.of(results["settings"]), {}
        if start and evaluation_settings(start) == evaluation_settings(results):
            before = {details["digest"]: start["benchmarks"][name] for name, details in start["details"].items()}
        for name, values in results["benchmarks"].items():
            own = before.get(results["details"][name]["digest"], {})
            for metric in (f"acc@{sampling.num_samples}", f"pass@{sampling.num_samples}", "reward"):
                if metric in values:
                    scores.append(Score(name, metric, values[metric], str(sampling), own.get(metric)))
    return scores


def of_folder(run: Path) -> list[Score]:
    """Those on its card, unless something has replaced the weights since, and those of `trl-zvp eval`."""
    record, written = CARD.get(run), []
    if not record or record["weights"] == weights_digest(run):
        written = [Score(*score) for score in upgrades.card_scores(record, run)]
    fresh = evaluated(run)
    # An evaluation of these very files takes the place of what the card had from it, or from before a merge.
    again = {(s.data, s.metric, sampling) for s in fresh for sampling in (s.sampling, _UNKNOWN)}
    return [score for score in written if (score.data, score.metric, score.sampling) not in again] + fresh


def set_scores(model_card: ModelCard, scores: list[Score]) -> None:
    """Give the card these scores and no others, as `model-index` and as a table."""
    results, rows = [], []
    for score in scores:
        data = card.dataset_type(score.data), score.data
        results.append(EvalResult("text-generation", *data, score.metric, score.value, metric_config=score.sampling))
        metric = f"{score.metric}\N{DAGGER}" if score.note else score.metric
        start = "not measured" if score.start is None else show(score.start, score.metric, unit="%")
        value = show(score.value, score.metric, unit="%")
        rows.append([card.escaped(score.data), metric, value, start, card.escaped(score.sampling)])
    model_card.data["model_name"] = model_card.data.get("model_name") or "model"
    model_card.data["eval_results"] = results or None
    notes = "".join(f"\n\n\N{DAGGER} {note}" for note in dict.fromkeys(s.note for s in scores) if note)
    header = ["data", "metric", "this model", "starting model", "sampling"]
    card.set_section(model_card, "### Evaluation", card.table(header, rows) + notes if rows else "")


def publish(model_card: ModelCard, folder: Path, scores: list[Score]) -> None:
    """Save the card in `folder`, and note which weights its scores belong to."""
    set_scores(model_card, scores)
    model_card.save(folder / "README.md")
    CARD.write(folder, {"weights": weights_digest(folder) if scores else None, "scores": scores})
