"""Turn a problem into a prompt, and prompts back into their template."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from datasets import Dataset, IterableDataset
from transformers import PreTrainedTokenizerBase

from trl_zvp.data.base_models import base_model_sign
from trl_zvp.data.columns import same_names
from trl_zvp.data.conversations import Messages, is_conversation, message_text
from trl_zvp.data.escapes import refuse_control_characters
from trl_zvp.data.fields import cell_text, field_names, fill, is_gold
from trl_zvp.data.layouts import PROBLEM_COLUMNS
from trl_zvp.errors import InputError

logger = logging.getLogger(__name__)

Template = str | Messages
_Guess = tuple[Template, dict[str, str]]  # with the column of each field

WHOLE_PROBLEM = "whole_problem"  # the column that keeps a problem which no one column of the source holds
_INSTRUCTION = "Work through it step by step, and put the final answer in \\boxed{}."
_CHAT = [{"role": "user", "content": f"{{problem}}\n\n{_INSTRUCTION}"}]
TEMPLATES: dict[str, Template] = {
    "chat": _CHAT,
    "base": f"Problem: {{problem}}\n{_INSTRUCTION}\nSolution:",
    "raw": "{problem}",
    "user": [{"role": "user", "content": "{problem}"}],
}
_BUILT_IN_TURNS = (TEMPLATES["chat"], TEMPLATES["user"], [{"role": "user", "content": TEMPLATES["base"]}])


def resolve_template(template: Template) -> Template:
    """A named template's text, or the user's own once it is checked."""
    if isinstance(template, str) and template in TEMPLATES:
        return TEMPLATES[template]
    is_messages = isinstance(template, list) and all(
        isinstance(message, dict) and "role" in message and isinstance(message.get("content"), str)
        for message in template
    )
    texts = _texts(template) if is_messages or isinstance(template, str) else []
    for text in texts:
        refuse_control_characters(text, "The prompt template")
    if all(map(is_gold, field_names(texts))):
        raise InputError(
            f"The prompt template {template!r} is not valid. Give one of {', '.join(map(repr, TEMPLATES))}, a text "
            "that holds {problem} or names columns in braces, or a list of messages (role and content) of which one "
            "does."
        )
    return template


def template_fields(template: Template) -> list[str]:
    """The names that a resolved template holds in braces."""
    return field_names(_texts(template))


def choose_template(
    template: Template, tokenizer: PreTrainedTokenizerBase, is_math: bool = True, as_chat_model: bool = False
) -> Template:
    """Settle `"auto"` on a named template. Only mathematics is asked to put its answer in a box."""
    if not tokenizer.chat_template and (template in ("chat", "user") or isinstance(template, list)):
        raise InputError(f"{tokenizer.name_or_path} has no chat template. Set the prompt template to 'base' or a text.")
    if template != "auto":
        return template
    sign = None if as_chat_model else base_model_sign(tokenizer)
    name = ("base" if is_math else "raw") if sign else ("chat" if is_math else "user")
    reason = sign or "has a chat template"
    logger.info("Using the prompt template %r, as %s %s.", name, tokenizer.name_or_path or "the model", reason)
    return name


def compose_template(template: Template, *, system_prompt: str | None = None, as_chat: bool = False) -> Template:
    """The resolved template after a system message. A text becomes a user message then, or with `as_chat`."""
    template = resolve_template(template)
    if not (system_prompt or as_chat):
        return template
    messages = [{"role": "user", "content": template}] if isinstance(template, str) else template
    if not system_prompt:
        return messages
    if any(message["role"] == "system" for message in messages):
        raise InputError("The prompt template has a system message, and a system prompt is set too. Keep one of them.")
    refuse_control_characters(system_prompt, "The system prompt")
    return [{"role": "system", "content": system_prompt}, *messages]


def settle_template(
    template: Template,
    tokenizer: PreTrainedTokenizerBase,
    is_math: bool,
    system_prompt: str | None,
    as_chat: bool,
    chat_template: str | None = None,
) -> Template:
    """The resolved template for this model, as training, the probe and evaluation all make it.

    `chat_template` is the one that the user gave, if any, which the tokenizer must already hold.
    """
    chosen = choose_template(template, tokenizer, is_math, as_chat_model=bool(chat_template))
    settled = choose_template(compose_template(chosen, system_prompt=system_prompt, as_chat=as_chat), tokenizer)
    if isinstance(settled, str) and chat_template:
        raise InputError(
            "chat_template can't apply, since the prompt template is plain text. Set prompt_template to 'auto', or set "
            "keep_chat_template to send the text as a user's message."
        )
    if isinstance(settled, str) and not base_model_sign(tokenizer):
        logger.warning(
            "The prompt template is plain text, so this chat model's chat template is NOT applied. Set "
            "keep_chat_template to send the text as a user's message."
        )
    return settled


def is_built_in(template: Template) -> bool:
    """Whether it is one of ours, which give way to a problem that is a finished prompt."""
    return template in (*TEMPLATES.values(), *_BUILT_IN_TURNS)


def make_prompt(problem: str | Messages, template: Template, values: Mapping[str, str] | None = None) -> str | Messages:
    """Fill in a resolved template with the problem, and with the `values` of its other fields."""
    if isinstance(problem, str):
        return _rewrite(template, partial(fill, values={**(values or {}), "problem": problem}))
    # Ready-made messages carry their own instructions, which the built-in templates would contradict.
    if template == TEMPLATES["raw"] or template in _BUILT_IN_TURNS:
        return problem
    text = text_of(problem)
    prompt = text + "\n" if template == TEMPLATES["base"] else make_prompt(text, template, values)
    if isinstance(prompt, str) or prompt[0]["role"] != "system" or template[1:] not in _BUILT_IN_TURNS:
        return prompt
    if problem[0]["role"] != "system":
        return [prompt[0], *problem]
    # Many chat templates refuse a second system message.
    return [{**problem[0], "content": f"{prompt[0]['content']}\n\n{message_text(problem[0])}"}, *problem[1:]]


def text_of(prompt: Template) -> str:
    """All the words of a prompt or template."""
    return "\n\n".join(_texts(prompt))


def _texts(template: Template) -> list[str]:
    return [template] if isinstance(template, str) else [message_text(message) for message in template]


def _rewrite(template: Template, change: Callable[[str], str]) -> Template:
    if isinstance(template, str):
        return change(template)
    return [{**message, "content": change(message["content"])} for message in template]


def infer_template(data: Dataset | IterableDataset | None) -> Template | None:
    """The template that turns other columns of `data` into its `prompt` column in every row, if there is one.

    Ready-made messages are the same under `"chat"`, `"user"` and `"raw"`, and give the first.
    """
    if not isinstance(data, Dataset) or "prompt" not in data.column_names or not len(data):
        return None
    data = data.with_format(None)
    head, tried = data[:100], []
    for guess in _guesses(head):
        template, sources = guess
        if guess not in tried and _reproduces(template, sources, head):
            if _reproduces(template, sources, data.select_columns(["prompt", *sources.values()])[:]):
                return template
            tried.append(guess)
    return None


def _reproduces(template: Template, sources: dict[str, str], columns: dict[str, list[Any]]) -> bool:
    with suppress(TypeError, KeyError, IndexError):  # a column of something else than problems
        for row, prompt in enumerate(columns["prompt"]):
            problem = columns[sources["problem"]][row] if "problem" in sources else ""
            values = {field: cell_text(columns[name][row]) for field, name in sources.items() if field != "problem"}
            if make_prompt(problem.strip() if isinstance(problem, str) else problem, template, values) != prompt:
                return False
        return True
    return False


def _guesses(head: dict[str, list[object]]) -> Iterator[_Guess]:
    """Templates that would give one of the prompts, the likeliest first."""
    names = [name for name in head if name != "prompt" and not is_gold(name)]
    ranked = (WHOLE_PROBLEM, *PROBLEM_COLUMNS, "original_prompt")
    known = [name for wanted in ranked for name in same_names(names, wanted)]
    others = sorted((name for name in names if name not in known), key=lambda name: -len(str(head[name][0])))
    varying = {name: name for name in (*known, *others) if any(cell != head[name][0] for cell in head[name])}
    for name in known:
        yield from _problem_guesses(head, name)
    for name in known:
        sources = {field: field for field in varying if field not in (name, "problem")} | {"problem": name}
        yield from (guess for guess in _put_fields_back(head, sources) if "problem" in guess[1])
    for name in others:
        yield from _problem_guesses(head, name)
    yield from _put_fields_back(head, varying)


def _problem_guesses(head: dict[str, list[object]], name: str) -> Iterator[_Guess]:
    problem, prompt, sources = head[name][0], head["prompt"][0], {"problem": name}
    if not isinstance(problem, str) and not is_conversation(problem):
        return
    yield from ((template, sources) for template in TEMPLATES.values())
    if is_conversation(problem) and is_conversation(prompt):
        added = str(prompt[0].get("content")).removesuffix(f"\n\n{problem[0].get('content')}")
        yield [{**prompt[0], "content": added}, *_CHAT], sources
    yield from _put_fields_back(head, sources)


def _put_fields_back(head: dict[str, list[object]], sources: dict[str, str]) -> Iterator[_Guess]:
    # In one row, a short value may also be a word of the template or another column's value. So try several.
    for row, prompt in enumerate(head["prompt"][:20]):
        fields = {cell_text(head[name][row]).strip(): field for field, name in sources.items()}
        fields.pop("", None)
        if not fields or not (isinstance(prompt, str) or is_conversation(prompt)):
            continue
        pattern = "|".join(map(re.escape, sorted(fields, key=len, reverse=True)))
        braced = {text: f"{{{field}}}" for text, field in fields.items()}
        with suppress(TypeError):  # a message that holds more than text
            template = _rewrite(prompt, partial(re.sub, pattern, lambda found, braced=braced: braced[found[0]]))
            if used := {field: sources[field] for field in template_fields(template) if field in sources}:
                yield template, used
