"""From every function's rewards to judged groups."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trl_zvp.errors import InputError, require_choice
from trl_zvp.method.groups import is_right, same
from trl_zvp.method.rollouts import Rollouts

KNOWN_CORRECTNESS_REWARDS = ("math_reward", "accuracy_reward", "reasoning_accuracy_reward")


def correctness_columns(names: Sequence[str], wanted: str | Sequence[str] | None) -> list[int]:
    """Which of the rewards say right or wrong. None of them stands for the weighted total."""
    if wanted:
        chosen = [wanted] if isinstance(wanted, str) else list(dict.fromkeys(wanted))
        for name in chosen:
            require_choice("zvp_correctness_reward", name, names)
            if names.count(name) > 1:
                raise InputError(f"zvp_correctness_reward={name!r} names several reward functions. Rename one.")
        return [names.index(name) for name in chosen]
    known = [name for name in names if name in KNOWN_CORRECTNESS_REWARDS]
    alike = [
        name for name in names if re.match(r"(?i)(?!.*(?:format|incorrect|inaccura|penal)).*(?:correct|accura)", name)
    ]
    return next(([names.index(found[0])] for found in (names, known, alike) if len(found) == 1), [])


class GroupClassifier:
    """Calls each response right, wrong or neither. Doing nothing to a group is always safe; the wrong sign never is.

    Attributes:
        columns: Those of `correctness_columns`.
    """

    def __init__(self, names: Sequence[str], weights: Tensor, settings: Any) -> None:
        self.names, self.columns = list(names), correctness_columns(names, settings.zvp_correctness_reward)
        self._seen: dict[str, list[float]] = {}
        self._weights, self._settings = weights.to("cpu", copy=True), settings

    @property
    def correctness_names(self) -> list[str]:
        return [self.names[column] for column in self.columns]

    @property
    def seen(self) -> dict[str, list[float]]:
        """For each correctness reward, or for the total, its lowest and highest finite value in training so far."""
        return dict(self._seen)

    def restart(self, seen: Mapping[str, list[float]] | None = None) -> None:
        """Forget the rewards that were seen, or go on from those of a stored run."""
        self._seen = dict(seen or {})

    def weigh_by(self, weights: Tensor) -> None:
        """A callback may change the trainer's weights. Totals that were seen under the old ones then say nothing."""
        if not self._weights.equal(weights.to(self._weights)):
            self._weights = weights.to(self._weights, copy=True)
            self._seen.pop("total", None)

    def is_right_or_wrong(self, rollouts: Rollouts) -> bool:
        """Whether an accuracy describes them: there is a threshold, or one value of 1 or more and one of 0 or less."""
        values = rollouts.correctness[rollouts.graded].unique().tolist()
        distinct = {round(value, 6) for value in itertools.chain(values, *self._seen.values())}
        right, wrong = {value for value in distinct if value >= 1}, {value for value in distinct if value <= 0}
        is_plain = len(right) <= 1 and len(wrong) <= 1 and distinct == right | wrong
        return is_plain or self._settings.zvp_reward_threshold is not None

    def __call__(self, rewards: Tensor, lengths: Tensor, cut_off: Tensor, remember: bool = True) -> Rollouts:
        """Takes `(groups, responses, functions)` rewards, and the `(groups, responses)` lengths and endings."""
        parts, settings = rewards * self._weights, self._settings
        total = _sum(parts)
        if settings.mask_ungraded:
            total = total.masked_fill(self._ungraded(rewards), torch.nan)
        judged = {self.names[column]: rewards[..., column] for column in self.columns} or {"total": total}
        stacked = torch.stack(list(judged.values()), dim=2)
        if ((~stacked.isnan()).sum(dim=2) > 1).any():
            raise InputError(
                f"Several of zvp_correctness_reward={list(judged)} scored one response. Each must give None on the "
                "rows of the others."
            )
        verdicts = torch.stack([self._verdicts(name, values, remember) for name, values in judged.items()]).sum(dim=0)
        if not self.columns and settings.zvp_reward_threshold is None:
            # Any of the functions may be the one that says right or wrong, so none may contradict the total.
            counted = parts[..., self._weights != 0]
            verdicts *= torch.where(verdicts > 0, ~(counted <= 0).any(dim=2), ~(counted > 0).any(dim=2))
        trained = lengths * ~cut_off if settings.mask_truncated_completions else lengths
        options = settings.zvp_shape_one_sided, settings.zvp_collapse_guard
        return Rollouts(_sum(stacked), total, lengths, trained, cut_off, verdicts, rewards, *options)

    def _ungraded(self, rewards: Tensor) -> Tensor:
        """`(groups, responses)`: where the grader failed. In a total with other rewards, that would count as wrong.

        `None` for a whole group says instead that the reward is one for another task.
        """
        if self.columns:
            missing = rewards[..., self.columns].isnan().all(dim=2, keepdim=True)
        else:  # any of the functions may be the one that says right or wrong
            missing = rewards[..., self._weights != 0].isnan()
        return (missing & ~missing.all(dim=1, keepdim=True)).any(dim=2)

    def _verdicts(self, name: str, values: Tensor, remember: bool) -> Tensor:
        if (threshold := self._settings.zvp_reward_threshold) is not None:
            return (2 * is_right(values, threshold).long() - 1) * ~values.isnan()
        finite = [*values[values.isfinite()].tolist(), *self._seen.get(name, ())]
        low, high = min(finite, default=math.inf), max(finite, default=-math.inf)
        if remember and finite:
            self._seen[name] = [low, high]
        is_best = same(values, torch.full_like(values, high))
        right = is_best & (values > 1 - 1e-6)
        # The best of several values may mean right even at 0 or below, as where wrong is -1 and right is 0.
        has_worse = is_right(values, low)
        if self._settings.zvp_shape_one_sided:  # the user has said that wrong answers differ in their rewards
            has_worse &= values == 0
        wrong = ~is_right(values) & ~(is_best & has_worse)
        return (right.long() - wrong.long()) * values.isfinite()


def _sum(values: Tensor) -> Tensor:
    """Over the last dimension, and NaN where all are."""
    return values.nansum(dim=-1).masked_fill(values.isnan().all(dim=-1), torch.nan)
