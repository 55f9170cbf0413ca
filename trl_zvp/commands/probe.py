"""`trl-zvp probe`."""

import shlex
from collections.abc import Sequence

from trl_zvp.commands.assembly import Assembly
from trl_zvp.evaluation.probe import PROBLEMS, probe_model
from trl_zvp.recipe import Recipe
from trl_zvp.redaction import without_secrets


def probe(recipe: Recipe, flags: Sequence[str] = ()) -> None:
    """Probe the recipe's model on its task, and print the result. The next command repeats the `flags`."""
    assembly, path = Assembly(recipe), recipe.task.pass_rates
    problems = len(assembly.train_dataset) if path else recipe.task.max_eval_problems or PROBLEMS
    if not path and not any(flag.startswith("--max_eval_problems") for flag in flags):  # a recipe's is for its scores
        problems = min(problems, PROBLEMS)
    again = shlex.join(_without_pass_rates(without_secrets(list(flags))))
    result = probe_model(
        **assembly.arguments(), max_problems=problems, pass_rates=path, flags=again, task=assembly.task
    )
    if recipe.args.should_log:
        print(result)


def _without_pass_rates(flags: list[str]) -> list[str]:
    """That file exists now."""
    pairs = zip(flags, ["", *flags], strict=False)
    return [flag for flag, before in pairs if "--pass_rates" not in (flag.partition("=")[0], before)]
