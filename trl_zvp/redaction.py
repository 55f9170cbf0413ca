"""Leave tokens, keys and passwords out of whatever is stored, printed or uploaded."""

import re
import shlex
from typing import Any, TypeVar, cast

T = TypeVar("T")
HIDDEN = "***"

_SECRET_NAME = re.compile(
    r"(?:.*[_-])?(?:token|secret|password|passwd|passphrase|credentials?|auth|authorization|bearer|cookie|signature"
    r"|sig|apikey)|(?:.*[_-])?(?:api|access|secret|private|license|subscription|openai|anthropic|judge)[_-]?key",
    re.IGNORECASE,
)
_VOCABULARY_TOKEN = re.compile(r"(?:.*_)?(?:bos|eos|pad|unk|sep|cls|mask|start|stop|end|think|answer|image|per)_token")
_PROMPTS = ("template", "prompt_template", "system_prompt", "chat_template")  # the model must get these as they are

_URL_LOGIN = re.compile(r"(?<=://)[^\s/'\"]+(?=@)")
_URL_PARAMETER = re.compile(r"[?&](?P<name>[\w-]+)=(?P<value>[^\s&'\"]+)")
_QUOTED_VALUE = re.compile(
    r"(?<![\w-])(?P<name>[\w-]+)['\"]?\s*[=:]\s*(?P<quote>['\"])(?P<value>(?:\\.|(?!(?P=quote))[^\\])*)(?P=quote)"
)
_KNOWN_KEY = re.compile(r"\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,})")


def is_secret(name: object) -> bool:
    """Whether a setting or an argument of this name holds a secret."""
    return bool(_SECRET_NAME.fullmatch(str(name))) and not _VOCABULARY_TOKEN.fullmatch(str(name))


def without_secrets(value: T) -> T:
    """A copy of some settings, a list of flags or a text, which is safe to write out.

    A setting or flag that is a secret is left out, and so is a recipe's `env`. A secret inside a text, such as the
    password of a URL or the `api_key` of a reward's factory, becomes `***`.
    """
    clean: Any = value
    if isinstance(value, dict):
        clean = {}
        for name, item in value.items():
            if name in _PROMPTS:
                clean[name] = item
            elif name != "env" and not is_secret(name):
                clean[name] = without_secrets(item)
    elif type(value) is list:
        clean = [without_secrets(item) for item in _without_secret_flags(cast(list, value))]
    elif type(value) is str:
        clean = _KNOWN_KEY.sub(HIDDEN, _URL_LOGIN.sub(HIDDEN, cast(str, value)))
        clean = _URL_PARAMETER.sub(_hide_value, clean)
        clean = _QUOTED_VALUE.sub(_hide_value, clean)
    return clean


def next_command(*words: object) -> str:
    """The line with which every command ends. It can be pasted into a shell."""
    return f"Next: trl-zvp {shlex.join(without_secrets(list(map(str, words))))}"


def _without_secret_flags(words: list[T]) -> list[T]:
    kept, is_value = [], False
    for word in words:
        flag, equals, _ = str(word).partition("=")
        # argparse takes any unambiguous beginning of a flag.
        if flag.startswith("--") and (is_secret(flag[2:]) or flag.replace("-", "_").startswith("__hub_t")):
            is_value = not equals
        elif is_value:
            is_value = False
        else:
            kept.append(word)
    return kept


def _hide_value(match: re.Match[str]) -> str:
    is_hidden = is_secret(match["name"]) or match["name"] == "key"
    start, end = match.start("value") - match.start(), match.end("value") - match.start()
    return match[0][:start] + (HIDDEN if is_hidden else without_secrets(match["value"])) + match[0][end:]
