"""`trl-zvp compare`: train several methods on the same seeds and budget, and say which is better."""

from trl_zvp.commands.compare.schedule import compare

__all__ = ["compare"]
