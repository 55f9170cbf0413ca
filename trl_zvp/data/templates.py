"""Turn a problem into a prompt."""

import json
from typing import Any

from datasets import Dataset

from trl_zvp.errors import InputError

Messages = list[dict[str, Any]]
Template = str | Messages

_MARK = "trl-zvp prompt template: "
_INSTRUCTION = "Work through it step by step, and put the final answer in \\boxed{}."
TEMPLATES: dict[str, Template] = {
    "chat": [{"role": "user", "content": f"{{problem}}\n\n{_INSTRUCTION}"}],
    "base": f"Problem: {{problem}}\n{_INSTRUCTION}\nSolution:",
    "raw": "{problem}",
}
_BARE_CHAT = [{"role": "user", "content": "{problem}"}]


def resolve_template(template: Template) -> Template:
    """A named template's text, or the user's own once it is checked."""
    if isinstance(template, str) and template in TEMPLATES:
        return TEMPLATES[template]
    if isinstance(template, str):
        texts = [template]
    elif isinstance(template, list) and all(isinstance(m, dict) and {"role", "content"} <= m.keys() for m in template):
        texts = [str(message["content"]) for message in template]
    else:
        texts = []
    if not any("{problem}" in text for text in texts):
        raise InputError(
            f"The prompt template {template!r} is not valid. Give one of {', '.join(map(repr, TEMPLATES))}, a text "
            "that holds {problem}, or a list of messages (role and content) of which one does."
        )
    return template


def make_prompt(problem: str | Messages, template: Template) -> str | Messages:
    """Fill in a resolved template. Only `{problem}` is replaced, so other braces and backslashes stay text."""
    if not isinstance(problem, str):
        # Ready-made messages carry their own instructions, which the built-in templates would contradict.
        if template in (TEMPLATES["chat"], TEMPLATES["raw"], _BARE_CHAT):
            return problem
        problem = "\n\n".join(message["content"] for message in problem)
        if template == TEMPLATES["base"]:
            return problem + "\n"
    if isinstance(template, str):
        return template.replace("{problem}", problem)
    return [{**message, "content": message["content"].replace("{problem}", problem)} for message in template]


def remember_template(data: Dataset, template: Template) -> None:
    """Note the template in the data set's description, which survives `select`, `shuffle` and `map`."""
    data.info.description = _MARK + json.dumps(template)


def remembered_template(data: object) -> Template | None:
    """The template that `load_problems` made this data set's prompts with, if it did."""
    description = getattr(data, "description", None) or ""
    return json.loads(description.removeprefix(_MARK).splitlines()[0]) if description.startswith(_MARK) else None


def choose_template(template: Template, tokenizer: Any, is_math: bool = True) -> Template:
    """Settle `"auto"`. Only mathematics is asked to put its answer in a box."""
    if not tokenizer.chat_template and (template == "chat" or isinstance(template, list)):
        raise InputError(f"{tokenizer.name_or_path} has no chat template. Set the prompt template to 'base' or a text.")
    if template != "auto":
        return template
    if tokenizer.chat_template:
        return "chat" if is_math else _BARE_CHAT
    return "base" if is_math else "raw"
