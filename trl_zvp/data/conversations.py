"""Split a recorded conversation into what was asked and the final reply."""

from typing import Any

_CHAT_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


def is_conversation(cell: object) -> bool:
    """Whether it is a list of turns, each with `role` and `content`, or with `from` and `value`."""
    return isinstance(cell, list) and bool(cell) and all(map(_is_turn, cell))


def _is_turn(turn: object) -> bool:
    if not isinstance(turn, dict):
        return False
    if "role" in turn:
        return turn["role"] in _CHAT_ROLES and "content" in turn
    return _role(turn) in _CHAT_ROLES and ("value" in turn or "ground_truth" in turn)


def split_conversation(cell: Any, holds_reply: bool) -> tuple[Any, Any]:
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


def _role(turn: dict[str, Any]) -> str:
    speaker = str(turn.get("from")).casefold()
    return _ROLES.get(speaker, speaker)
