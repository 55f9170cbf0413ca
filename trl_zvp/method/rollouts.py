"""A batch of graded responses, and the group statistics that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch

from trl_zvp.method.groups import GroupKind, classify_groups

_PER_RESPONSE = ("correctness", "total", "lengths", "trained_lengths", "cut_off", "verdicts", "rewards")


class Episode(NamedTuple):
    """One response to a prompt, with any tool calls and their results."""

    prompt_ids: list[int]
    token_ids: list[int]
    own_tokens: list[int] | None  # 1 where the model wrote the token, 0 where a tool did; `None` without tools
    completion: Any  # as the rewards saw it: a text, or messages
    logged: dict[str, Any]  # what the rewards gave to `log_extra`
    prompt: Any = None  # these two are kept only where TRL is to score the episode later
    rest: tuple[Any, ...] = ()

    @property
    def length(self) -> int:
        return len(self.token_ids) if self.own_tokens is None else sum(self.own_tokens)

    @property
    def tool_calls(self) -> int:
        return 0 if isinstance(self.completion, str) else sum(m.get("role") == "tool" for m in self.completion)


@dataclass(frozen=True)
class Rollouts:
    """The responses of all processes. Tensors are `(groups, responses)`, on the CPU."""

    correctness: torch.Tensor  # the reward that says right or wrong; NaN for `None`
    total: torch.Tensor  # the weighted sum of rewards, which GRPO normalises
    lengths: torch.Tensor  # tokens that the model generated
    trained_lengths: torch.Tensor  # those of them that reach the loss
    cut_off: torch.Tensor
    verdicts: torch.Tensor  # +1 for right, -1 for wrong, 0 for neither
    rewards: torch.Tensor  # with a last dimension for the functions
    one_sided: bool = False  # whether a group with one verdict counts as tied even where its rewards differ
    guarded: bool = False  # whether the groups that are `at_risk` go unshaped
    episodes: Sequence[Sequence[Episode]] = ()  # by group

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The groups of several batches, in order."""
        joined: dict[str, Any] = {name: torch.cat([getattr(p, name) for p in parts]) for name in _PER_RESPONSE}
        return replace(parts[0], episodes=[group for part in parts for group in part.episodes], **joined)

    def select(self, groups: torch.Tensor | slice) -> Self:
        """The groups at an index, a mask or a slice."""
        episodes = [self.episodes[i] for i in torch.arange(len(self))[groups].tolist() if self.episodes]
        return replace(self, episodes=episodes, **{name: getattr(self, name)[groups] for name in _PER_RESPONSE})

    def __len__(self) -> int:
        return len(self.correctness)

    @cached_property
    def kinds(self) -> torch.Tensor:
        """`(groups,)` values of `GroupKind`."""
        kinds = classify_groups(self.correctness)
        tied = (kinds == GroupKind.ALL_RIGHT) | (kinds == GroupKind.ALL_WRONG)
        kinds[tied] = GroupKind.UNDECIDED
        eligible = kinds != GroupKind.UNSCORED if self.one_sided else tied
        for verdict, kind in ((1, GroupKind.ALL_RIGHT), (-1, GroupKind.ALL_WRONG)):
            kinds[eligible & ((self.verdicts == verdict) | self.correctness.isnan()).all(dim=1)] = kind
        return kinds

    @property
    def at_risk(self) -> torch.Tensor:
        """`(groups,)`: all wrong, with a response that ends at once beside a longer one."""
        return (self.kinds == GroupKind.ALL_WRONG) & self._ended_at_once.any(dim=1) & (self.lengths > 2).any(dim=1)

    @property
    def _ended_at_once(self) -> torch.Tensor:
        return (self.lengths <= 2) & ~self.cut_off

    @cached_property
    def signs(self) -> torch.Tensor:
        """The side on which RL-ZVP shapes each response: +1, -1 or 0."""
        shaped = (self.kinds == GroupKind.ALL_RIGHT) | (self.kinds == GroupKind.ALL_WRONG)
        return self.verdicts * (shaped & ~(self.at_risk & self.guarded))[:, None]

    @property
    def right(self) -> torch.Tensor:
        """Whether each response is right."""
        return self.verdicts > 0

    @property
    def graded(self) -> torch.Tensor:
        """Whether each response has a correctness reward that can be counted."""
        return self.correctness.isfinite()

    @property
    def pass_rates(self) -> torch.Tensor:
        """`(groups,)` shares of the graded responses that are right, and NaN where none is graded."""
        return self.right.sum(dim=1).double() / self.graded.sum(dim=1)

    @property
    def mean_rewards(self) -> torch.Tensor:
        """The same for the correctness reward."""
        return self.correctness.double().where(self.graded, torch.nan).nanmean(dim=1)

    @property
    def wasted(self) -> torch.Tensor:
        """Whether GRPO gives each response no advantage. A format reward that differs within a tie is no waste."""
        return (classify_groups(self.total) != GroupKind.MIXED)[:, None] | self.total.isnan()

    def count(self, *kinds: GroupKind) -> int:
        """The number of groups of these kinds."""
        return int(torch.isin(self.kinds, torch.tensor(kinds)).sum())

    def share(self, *kinds: GroupKind) -> float:
        """The share of groups of these kinds."""
        return self.count(*kinds) / len(self)

    @property
    def tied_share(self) -> float:
        """The share of groups whose rewards tie."""
        return self.share(GroupKind.ALL_RIGHT, GroupKind.ALL_WRONG, GroupKind.UNDECIDED)

    @property
    def wasted_token_share(self) -> float:
        """The share of trained tokens to which GRPO gives no advantage."""
        return int(self.trained_lengths[self.wasted].sum()) / max(int(self.trained_lengths.sum()), 1)

    @property
    def accuracy(self) -> float:
        """The mean over groups of the share of right responses among those with a reward."""
        return self.pass_rates.nanmean().nan_to_num().item()

    @property
    def mean_length(self) -> float:
        """Generated tokens per response."""
        return self.lengths.double().mean().item()

    @property
    def ended_at_once_share(self) -> float:
        """The share of responses that the model ended within two tokens."""
        return self._ended_at_once.double().mean().item()

    @property
    def cut_off_wrong_share(self) -> float:
        """The share of all-wrong groups in which most responses hit the length limit."""
        cut_off = self.cut_off[self.kinds == GroupKind.ALL_WRONG].float().mean(dim=1) > 0.5
        return int(cut_off.sum()) / max(len(cut_off), 1)

    @property
    def unfinished_not_wrong(self) -> bool:
        """Whether the length limit explains most all-wrong groups. It doesn't if cut-off responses are often right."""
        return self.cut_off_wrong_share > 0.5 and int((self.right & self.cut_off).sum()) <= int(self.right.sum()) / 2

    def metrics(self) -> dict[str, float]:
        """The values logged for a batch. A kind that doesn't occur has no length."""
        metrics = {"accuracy": self.accuracy, "groups/frac_wasted_tokens": self.wasted_token_share}
        if self.guarded:
            metrics["groups/frac_guarded"] = self.at_risk.double().mean().item()
        for kind in GroupKind:
            metrics[f"groups/frac_{kind.label}"] = self.share(kind)
            if self.count(kind):
                metrics[f"groups/length_{kind.label}"] = self.select(self.kinds == kind).mean_length
        return metrics
