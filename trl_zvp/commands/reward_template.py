"""A reward to edit. As it stands, a response is right if it says what the answer column says, and nothing else."""

import json
import unicodedata

from trl_zvp.errors import InputError


def correctness(completions: list, solution: list | None = None, **columns: object) -> list[float | None]:
    """A reward for each response. `solution` holds the answers, and `columns` has a list for each other column."""
    if solution is None:
        raise InputError(f"The data has no answer column. Set answer_column, or say in {__file__} what is right.")
    responses = [each if isinstance(each, str) else each[-1].get("content") or "" for each in completions]
    return [grade(response, answer) for response, answer in zip(responses, solution, strict=True)]


def grade(response: str, answer: object) -> float | None:
    """1.0 for right, 0.0 for wrong, and None where it can't be told."""
    if answer in (None, ""):
        return None
    after_reasoning = response.rpartition("</think>")[2]
    return float(meaning(after_reasoning) == meaning(answer))


def meaning(text: object) -> object:
    """JSON is compared by its values. In other text, case, spacing and a full stop at the end don't count."""
    if not isinstance(text, str):
        return text
    text = unicodedata.normalize("NFC", text).strip().removeprefix("```json").strip("`").strip()
    if text.startswith(("{", "[")):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            pass
    return " ".join(text.casefold().split()).removesuffix(".")
