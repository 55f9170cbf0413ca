"""`trl-zvp probe`."""

import textwrap

from trl_zvp.commands.assembly import Assembly
from trl_zvp.evaluation.probe import PROBLEMS, probe_model
from trl_zvp.recipe import Recipe


def probe(recipe: Recipe) -> None:
    """Probe the recipe's model on its task, and print the result."""
    assembly, path = Assembly(recipe), recipe.task.pass_rates
    problems = len(assembly.train_dataset) if path else recipe.task.max_eval_problems or PROBLEMS
    result = probe_model(**assembly.arguments(), max_problems=problems, pass_rates=path)
    if recipe.args.should_log:
        print("\n".join(textwrap.fill(line, 100) for line in str(result).splitlines()))
