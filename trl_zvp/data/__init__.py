"""Problems from a file or the Hub."""

from trl_zvp.data.problems import load_problems

__all__ = ["load_problems"]
