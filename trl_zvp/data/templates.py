"""Turn a problem into a prompt."""

import logging
import re
from contextlib import suppress
from operator import eq
from pathlib import Path
from typing import Any

from datasets import Dataset

from trl_zvp.data.escapes import refuse_control_characters
from trl_zvp.data.layouts import PROBLEM_COLUMNS
from trl_zvp.errors import InputError

logger = logging.getLogger(__name__)

Messages = list[dict[str, Any]]
Template = str | Messages

WHOLE_PROBLEM = "whole_problem"  # the column that keeps a problem which no one column of the source holds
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
    for text in texts:
        refuse_control_characters(text, "The prompt template")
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
    return _replace(template, "{problem}", problem)


def _replace(template: Template, old: str, new: str) -> Template:
    if isinstance(template, str):
        return template.replace(old, new)
    return [{**message, "content": message["content"].replace(old, new)} for message in template]


def infer_template(data: Any) -> Template | None:
    """The template that turns another column of `data` into its `prompt` column in every row, if there is one."""
    if not isinstance(data, Dataset) or "prompt" not in data.column_names or not len(data):
        return None
    data = data.with_format(None)
    first, prompts = data[0], data["prompt"][:]
    names = [name for name in first if name not in ("prompt", "solution")]
    names.sort(key=lambda name: (name != WHOLE_PROBLEM, name not in PROBLEM_COLUMNS, -len(str(first[name]))))
    for name in (name for name in names if isinstance(first[name], str | list)):
        problems = [cell.strip() if isinstance(cell, str) else cell for cell in data[name][:]]
        # The longest problem is the least likely to also occur in the template's own words.
        problem, prompt = max(zip(problems, prompts, strict=True), key=lambda pair: len(str(pair[0])))
        with suppress(TypeError, KeyError, AttributeError):  # a column of something else than problems
            text = str(make_prompt(problem, "{problem}\n"))[:-1]
            for template in (*TEMPLATES.values(), _replace(prompt, text, "{problem}")):
                made = (make_prompt(problem, template) for problem in problems)
                if "{problem}" in str(template) and all(map(eq, made, prompts)):
                    return template
    return None


def choose_template(template: Template, tokenizer: Any, is_math: bool = True) -> Template:
    """Settle `"auto"`. Only mathematics is asked to put its answer in a box."""
    if not tokenizer.chat_template and (template == "chat" or isinstance(template, list)):
        raise InputError(f"{tokenizer.name_or_path} has no chat template. Set the prompt template to 'base' or a text.")
    if template != "auto":
        return template
    sign = _base_model_sign(tokenizer)
    name = ("base" if is_math else "raw") if sign else ("chat" if is_math else "user")
    reason = sign or "has a chat template"
    logger.info("Using the prompt template %r, as %s %s.", name, tokenizer.name_or_path or "the model", reason)
    return _BARE_CHAT if name == "user" else name


def _base_model_sign(tokenizer: Any) -> str | None:
    """Why the model is taken not to be tuned for chat, if it is. Qwen's base models ship a chat template too."""
    if not tokenizer.chat_template:
        return "has no chat template"
    path, chat = str(tokenizer.name_or_path), str(tokenizer.chat_template)
    # The folders above say nothing about the model, but the Hub's cache keeps its name two levels up.
    name = Path(re.sub(r"[\\/]snapshots[\\/]\w+[\\/]?$", "", path)).name.casefold()
    words = re.split(r"[-_ ]+", name)
    if {"instruct", "chat", "it", "sft", "dpo", "distill", "thinking"}.intersection(words):
        return None
    # A user's folder `base` or `run1-base` is as likely the starting point of an experiment.
    is_published = not Path(path).is_dir() or re.search(r"\d[bm][-_]", name)
    if is_published and {"base", "pt"}.intersection(words[1:]):
        return "is named as a base model"
    end = str(tokenizer.eos_token)
    if (
        end in ("<|endoftext|>", "<|end_of_text|>")
        and "<|im_end|>" in chat
        and not (end in chat or "eos_token" in chat)
    ):
        return f"ends its text with {end}, which its chat template never uses"
    return None
