"""The table of a method's three independent choices, and the methods that have a name."""

from collections.abc import Callable
from typing import Any, NamedTuple

from trl_zvp.method.rules import grpo, maxrl, ngrpo, right_only, zvp
from trl_zvp.sampling import ties
from trl_zvp.sampling.prompts import greso, in_turn
from trl_zvp.user_code import import_function


class Part(NamedTuple):
    code: Callable[..., Any]
    name: str | None = None  # in the model card, where it differs from GRPO
    arxiv: str | None = None
    prefixes: tuple[str, ...] = ()  # of the settings that only this part reads


CHOICES = {
    "advantage_rule": {
        "zvp": Part(zvp.zvp, "RL-ZVP", "2509.21880", (*zvp.SETTINGS, "zvp_collapse_guard")),
        "grpo": Part(grpo.grpo),
        "ngrpo": Part(ngrpo.ngrpo, "NGRPO", "2509.18851"),
        "maxrl": Part(maxrl.maxrl, "MaxRL", "2602.02710"),
        "right_only": Part(right_only.right_only, "training on right responses"),
    },
    "prompt_selection": {
        "in_turn": Part(in_turn.InTurn),
        "greso": Part(greso.Skipping, "GRESO", "2506.02177", ("greso_",)),
    },
    "tied_groups": {
        "train": Part(ties.train),
        "drop": Part(ties.drop, "dynamic sampling", "2503.14476", ("max_sampling_rounds",)),
        "fill": Part(ties.fill, "bounded dynamic sampling", None, ("fill_after_rounds",)),
    },
}


class Method(NamedTuple):
    """One entry of each table. The rule may also be the user's own."""

    advantage_rule: str = "grpo"
    prompt_selection: str = "in_turn"
    tied_groups: str = "train"

    @property
    def name(self) -> str:
        """As `--method` takes it, or else the choices joined by "+"."""
        changed = [choice for choice, default in zip(self[1:], Method()[1:], strict=True) if choice != default]
        joined = "+".join([self.advantage_rule.rpartition(":")[2], *changed])
        return next((name for name, method in METHODS.items() if method == self), joined)

    @property
    def has_rounds(self) -> bool:
        """Whether the trainer draws the prompts itself, in place of TRL's data loader."""
        return self[1:] != Method()[1:]

    @property
    def rule(self) -> Callable[..., Any]:
        """The advantage rule's function."""
        if part := CHOICES["advantage_rule"].get(self.advantage_rule):
            return part.code
        return getattr(self.advantage_rule, "function", None) or import_function(self.advantage_rule, "advantage rule")

    @property
    def parts(self) -> list[Part]:
        return [CHOICES[kind][choice] for kind, choice in self._asdict().items() if choice in CHOICES[kind]]

    def with_settings(self, settings: Any) -> "Method":
        """A config's own choices win."""
        return Method(*(getattr(settings, kind) or choice for kind, choice in self._asdict().items()))


METHODS = {
    "zvp": Method("zvp"),
    "grpo": Method(),
    "ds": Method(tied_groups="drop"),
    "greso": Method("grpo", "greso", "drop"),
}
METHODS |= {rule: Method(rule) for rule in CHOICES["advantage_rule"]}
