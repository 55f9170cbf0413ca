"""`trl-zvp check`: try a recipe on this machine before training with it."""

from trl_zvp.commands.check.command import check

__all__ = ["check"]
