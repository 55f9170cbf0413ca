"""`trl-zvp probe`."""

import textwrap

from trl_zvp.commands.assembly import Assembly
from trl_zvp.evaluation.probe import PROBLEMS, probe_model
from trl_zvp.recipe import Recipe


def probe(recipe: Recipe) -> None:
    """Probe the recipe's model on its task, and print the result."""
    result = probe_model(**Assembly(recipe).arguments(), max_problems=recipe.task.max_eval_problems or PROBLEMS)
    if recipe.args.should_log:
        print("\n".join(textwrap.fill(line, 100) for line in str(result).splitlines()))
