"""Recorded conversations: what was asked, the final reply, and chats that are already rendered as text."""

import re
from typing import Any, TypeGuard

Message = dict[str, Any]
Messages = list[Message]

_CHAT_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
# It starts with a special token, and has the opening of an assistant's turn. In order: ChatML, Llama 3, Gemma, Gemma 4,
# Mistral, gpt-oss, Granite, and Phi, OLMo, GLM and DeepSeek.
_SPECIAL_START = re.compile(r"\s*(?:<[|\uff5c]|<s>|<bos>|<start_of_turn>|\[INST\]|\[gMASK\])")
_ASSISTANT_TURN = re.compile(
    r"<\|im_start\|>assistant|<\|start_header_id\|>assistant|<start_of_turn>model|<\|turn>model|\[/INST\]"
    r"|<\|start\|>assistant|<\|start_of_role\|>assistant|<[|\uff5c][aA]ssistant[|\uff5c]>"
)


def is_conversation(cell: object) -> TypeGuard[Messages]:
    """Whether it is a list of turns, each with `role` and `content`, or with `from` and `value`."""
    return isinstance(cell, list) and bool(cell) and all(map(_is_turn, cell))


def _is_turn(turn: object) -> bool:
    if not isinstance(turn, dict):
        return False
    if "role" in turn:
        return turn["role"] in _CHAT_ROLES and "content" in turn
    return _role(turn) in _CHAT_ROLES and ("value" in turn or "ground_truth" in turn)


def message_text(message: Message) -> str:
    """Its words, also where its content is a list of texts and images."""
    content = message.get("content") or message.get("value") or ""
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content if isinstance(part, dict))
    return str(content)


def rendered_text(prompt: object) -> str | None:
    """The text of a prompt that a chat template has already rendered, be it plain or wrapped in one message."""
    text = prompt[0].get("content") if is_conversation(prompt) and len(prompt) == 1 else prompt
    if isinstance(text, str) and _SPECIAL_START.match(text) and _ASSISTANT_TURN.search(text):
        return text
    return None


def split_conversation(cell: object, holds_reply: bool) -> tuple[Any, Any]:
    """The problem and the reply, if any. Chat messages stay whole unless the column `holds_reply`."""
    if not is_conversation(cell):
        return cell, None
    if "role" in cell[0]:
        has_reply = holds_reply and cell[-1].get("role") == "assistant"
        return (cell[:-1], cell[-1].get("content")) if has_reply else (cell, None)
    turns = [{"role": _role(turn), "content": turn.get("value") or ""} for turn in cell]
    reply = None
    if turns[-1]["role"] == "assistant":
        gold, reply = cell[-1].get("ground_truth"), turns.pop()["content"]
        if gold is not None:
            reply = gold.get("value") if isinstance(gold, dict) else gold
    # A lone question is plain text, so that the template asks for a box as it does for any other.
    return (turns[0]["content"] if [turn["role"] for turn in turns] == ["user"] else turns), reply


def _role(turn: Message) -> str:
    speaker = str(turn.get("from")).casefold()
    return _ROLES.get(speaker, speaker)
