"""`trl-zvp tune`: turn a recipe and some hours into the best model, and say whether it learned."""

from trl_zvp.commands.tune.command import tune

__all__ = ["tune"]
