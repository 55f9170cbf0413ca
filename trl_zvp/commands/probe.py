"""`trl-zvp probe`."""

from collections.abc import Sequence

from trl_zvp.commands.assembly import Assembly
from trl_zvp.evaluation.probe import PROBLEMS, probe_model
from trl_zvp.recipe import parse_recipe


def probe(flags: Sequence[str]) -> None:
    """Probe the recipe's model on its task, and print the result. The next command repeats the `flags`."""
    recipe = parse_recipe(flags, "trl-zvp probe")
    assembly, path = Assembly(recipe), recipe.task.pass_rates
    problems = recipe.task.max_eval_problems or PROBLEMS
    if path:
        problems = len(assembly.train_dataset)
    elif not any(flag.startswith("--max_eval_problems") for flag in flags):  # a recipe's is for its scores
        problems = min(problems, PROBLEMS)
    pairs = zip(flags, ["", *flags], strict=False)
    again = [flag for flag, before in pairs if "--pass_rates" not in (flag.partition("=")[0], before)]  # it exists then
    result = probe_model(
        **assembly.arguments(), max_problems=problems, pass_rates=path, flags=again, task=assembly.task
    )
    if recipe.args.should_log:
        print(result)
