"""Tell reasoning from the answer where special tokens divide them, and the tokenizer has no parser of its own.

Decoding drops those tokens, so a reward would read the reasoning as part of the answer.
"""

import re

from transformers import PreTrainedTokenizerBase

# A token by which a tokenizer shows its format: the patterns that open and close reasoning in it.
_FORMATS = {
    "<|channel|>": (
        r"<\|channel\|>(?!final)[^<]*(?:<\|message\|>)?",
        r"(?:<\|start\|>assistant)?<\|channel\|>final(?:[^<]|<\|constrain\|>)*",
    ),
    "<|channel>": (r"<\|channel>(?:thought)?", r"<channel\|>"),
    "[THINK]": (r"\[THINK\]", r"\[/THINK\]"),
    "<|START_THINKING|>": (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),
    "<seed:think>": ("<seed:think>", "</seed:think>"),
    "<think>": ("<think>", "</think>"),
}


class ReasoningReader:
    """Decodes with `<think>` and `</think>` in place of the tokenizer's own marks."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._decode = tokenizer.decode
        added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
        if not added.get("<think>"):  # decoding keeps it, and rewards know it
            added.pop("<think>", None)
        self._format = next((patterns for token, patterns in _FORMATS.items() if token in added), None)
        special = [re.escape(token) for token, is_special in added.items() if is_special]
        self._special = re.compile("|".join(token for token in special if token not in ("<think>", "</think>")))

    @property
    def is_needed(self) -> bool:
        return self._format is not None

    def with_special_tokens(self, ids: list[int]) -> str:
        text = self._decode(ids)
        if self._format is None:
            return text
        opening, closing = self._format
        return re.sub(opening, "<think>", re.sub(closing, "</think>", text))

    def text(self, ids: list[int]) -> str:
        if self._format is None:
            return self._decode(ids, skip_special_tokens=True)
        return self._special.sub("", self.with_special_tokens(ids))

    def message(self, ids: list[int], prompt_is_open: bool) -> dict[str, str]:
        """As a response parser gives it. Reasoning that was cut off leaves no content."""
        text = self.text(ids)
        if prompt_is_open:
            text = "<think>" + text
        before, _, last = text.rpartition("</think>")
        content, _, unfinished = last.partition("<think>")
        message = {"role": "assistant", "content": content}
        if "<think>" in text or before:
            message["reasoning_content"] = re.sub("</?think>", "", before + unfinished)
        return message
