"""What a tuning leaves beside its model: the scores in the card, a recipe, and a summary."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import yaml
from huggingface_hub import ModelCard

from trl_zvp.choices import METHODS, Method
from trl_zvp.commands.compare.experiment import next_for_recipe
from trl_zvp.commands.compare.factory import Settings, TrainerFactory
from trl_zvp.config import LENGTH
from trl_zvp.method.gains import Gain
from trl_zvp.publishing import scores
from trl_zvp.publishing.hub import next_for_model
from trl_zvp.recipe import as_settings
from trl_zvp.recipe_file import read_config
from trl_zvp.redaction import without_secrets
from trl_zvp.report.rates import Tuning
from trl_zvp.report.verdicts import RunScore, listed
from trl_zvp.store.files import SCORE
from trl_zvp.store.folders import write_text


def write_results(factory: TrainerFactory, method: Settings, state: Tuning, folder: Path) -> None:
    """`method` has the winner's own settings. `state` gets the gain and the summary."""
    best, score = folder / "best", SCORE.read(folder / "best")
    gain = Gain.of(SCORE.read(folder / "start")["by_problem"], score["by_problem"])
    assert gain is not None
    own = scores.Score("held out", gain.metric, gain.after, score["sampling"], gain.before)
    scores.publish(ModelCard.load(best / "README.md"), best, [own])

    settings = factory.stored_defaults | method | state["settings"] | {"keep_best": state["keep_best"]}
    settings |= {"max_steps": score["updates"], "seed": 0, "output_dir": str(folder / "again")}
    path = _recipe_path(folder, state.get("recipe"), factory.config)
    state["recipe"] = yaml.safe_dump(_recipe(factory, settings, folder), sort_keys=False, allow_unicode=True)
    write_text(path, state["recipe"])
    state["gain"], state["summary"] = gain._asdict(), list(_summary(state, gain, score, factory, best, path))


def _recipe_path(folder: Path, written_before: str | None, config: Path | None) -> Path:
    """Never a file that the user wrote, edited or gave as the recipe."""
    names = itertools.chain(["recipe.yaml"], (f"recipe-{number}.yaml" for number in itertools.count(2)))
    while (path := folder / next(names)).exists():
        is_given = config is not None and path.samefile(config)
        if written_before and path.read_bytes().splitlines() == written_before.encode().splitlines() and not is_given:
            break
    return path


def _recipe(factory: TrainerFactory, settings: Settings, folder: Path) -> Settings:
    """The user's recipe with the winner's settings. For a script it holds only those."""
    recipe = {name: getattr(value, "__name__", value) for name, value in settings.items()}
    if not factory.flags:
        return without_secrets(recipe)
    own = {name: value for name, value in as_settings(factory.flags).items() if name not in LENGTH}
    if factory.benchmarks:
        own |= {"eval_dataset_name": factory.benchmarks[0], "dataset_test_split": None, "held_out_problems": 0}
    recipe = own | recipe
    if (method := Method(*(str(recipe[kind]) for kind in Method._fields)).name) in METHODS:
        recipe = {name: value for name, value in recipe.items() if name not in Method._fields} | {"method": method}

    # A setting with a secret in it stays in the user's file, which the recipe then extends.
    safe, in_file = without_secrets(recipe), read_config(factory.config) if factory.config else {}
    hidden = [name for name in in_file if name in recipe and recipe[name] != safe.get(name)]
    inherited = [name for name in hidden if recipe[name] in (in_file[name], [in_file[name]])]
    if not (factory.config and inherited):
        return safe
    unset: Settings = {name: None for name in ("max_rollouts", "max_hours", *Method._fields) if name in in_file}
    kept = {name: value for name, value in safe.items() if name not in inherited}
    return {"extends": os.path.relpath(factory.config.resolve(), folder.resolve())} | unset | kept


def _summary(
    state: Tuning, gain: Gain, score: RunScore, factory: TrainerFactory, best: Path, recipe: Path
) -> Iterator[str]:
    """The report shows the last three lines as the result."""
    yield from state.get("notes", ())
    if score["alarms"]:
        yield f"The long run raised {', '.join(score['alarms'])}. {best / 'log.txt'} says what to do."
    subject = "The winner" if state["rivals"] else "The model"
    winner = f"{subject} is {state['winner']} with {listed(state['settings'])}"
    winner += f", trained for {score['updates']:,} updates. Its recipe is {recipe}."
    if rivals := [label for label in state["rivals"] if label != state["winner"]]:
        winner += f" The trials could not tell it from {' or '.join(rivals)}."
    yield winner
    yield f"{gain} Nothing was chosen by these problems. Sampling: {score['sampling']}."
    if gain.low > 0:
        yield next_for_model(best)
    else:
        advice = "Nothing beat the start. More hours go on from here, but first see whether it ever earns a reward."
        yield f"{advice} {next_for_recipe(factory, 'probe', 'probe_model(...)')}"
