"""Where a response ends."""

import bisect
import re
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from trl_zvp.data.templates import Template

Tokens = list[list[int]]
# Other labels, such as "Numbers:", are as likely to be repeated within a response.
_LABEL = re.compile(r"^((?:#+ )?(?:Problem|Question|Q|Task|Exercise|User|Human):)\s*\{", re.MULTILINE)


def next_problem(template: Template | None) -> str | None:
    """How a base model that has answered under this template would begin another problem."""
    label = _LABEL.search(template) if isinstance(template, str) else None
    return f"\n{label[1]}" if label else None


def room_after(prompt: list[int], limit: int, context: int | None) -> int:
    """The tokens that a response may have."""
    return max(min(limit, context - len(prompt)), 1) if context else limit


@dataclass(frozen=True)
class Limits:
    tokenizer: PreTrainedTokenizerBase
    tokens: int
    context: int | None  # on a prompt and its response together
    end_tokens: list[int]
    stop_strings: list[str]

    def room_after(self, prompt: list[int]) -> int:
        return room_after(prompt, self.tokens, self.context)

    def has_stop(self, ids: list[int]) -> bool:
        text = self.tokenizer.decode(ids) if self.stop_strings else ""
        return any(stop in text for stop in self.stop_strings)

    def has_ended(self, ids: list[int]) -> bool:
        return not set(self.end_tokens).isdisjoint(ids) or self.has_stop(ids)

    def up_to_a_stop(self, ids: list[int]) -> list[int]:
        """As far as the token that completes the first stop string."""
        if not self.has_stop(ids):
            return ids
        return ids[: bisect.bisect(range(len(ids)), False, key=lambda length: self.has_stop(ids[:length]))]
