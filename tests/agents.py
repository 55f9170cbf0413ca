"""A tokenizer that renders and parses tool calls, and a policy that makes them. TRL runs the calls for real."""

import json
import re

import torch

from benchmarks.characters import character_tokenizer
from tests.support import EOS, tiny_model

TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<eos>{% endfor %}"
    "{% if add_generation_prompt %}a:{{ '~' if enable_thinking is false }}{% endif %}"
)
CALLS = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
RESPONSES = {
    "defaults": {"role": "assistant"},
    "start_anchor": "a:",
    "fields": {
        "tool_calls": CALLS | {"transform": {"type": "function", "function": "{content}"}},
        "reasoning_content": {"open": "(", "close": ")", "content": "text"},
        "content": {"close": "<eos>", "content": "text"},
    },
}


def agent_tokenizer():
    tokenizer = character_tokenizer()
    tokenizer.chat_template, tokenizer.response_template = TEMPLATE, RESPONSES
    return tokenizer


def save_agent(folder):
    tiny_model().save_pretrained(folder)
    agent_tokenizer().save_pretrained(folder)
    return str(folder)


def _reply(text, is_careful):
    """Look the code up and try it, or guess. What isn't offered in the prompt isn't called."""

    def call(name, **arguments):
        return f"<call>{json.dumps({'name': name, 'arguments': arguments})}</call>"

    results = re.findall(r"<eos>t:(.*?)<eos>", text)
    if not results and is_careful and "[lookup]" in text:
        return call("lookup", owner=re.search(r"of (\w+)", text)[1])
    if "[unlock]" in text and not any("vault" in result for result in results):
        return call("unlock", code=results[0] if results else "?")
    return f"(so){results[-1] if results else 'yes' if is_careful else 'no idea'}"


def act_as_an_agent(monkeypatch):
    """Every second episode is careful, unless the owner's name starts with a "d"."""
    tokenizer = agent_tokenizer()

    def generate(self, input_ids, **_):
        texts = [tokenizer.decode(ids) for ids in input_ids]
        replies = [_reply(text, row % 2 == 0 and "of d" not in text) for row, text in enumerate(texts)]
        rows = [torch.tensor([*tokenizer.encode(reply), EOS]) for reply in replies]
        return torch.cat([input_ids, torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)], dim=1)

    monkeypatch.setattr("transformers.GenerationMixin.generate", generate)
