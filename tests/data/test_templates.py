import logging
from types import SimpleNamespace

import pytest

from benchmarks.characters import character_tokenizer
from trl_zvp.data.templates import choose_template

CHATML = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"


@pytest.mark.parametrize(
    ("name", "end", "chat_template", "expected"),
    [
        ("Qwen/Qwen3-1.7B-Base", "<|endoftext|>", CHATML, "base"),
        ("Qwen/Qwen3-1.7B-Base", "<|im_end|>", CHATML, "base"),
        ("Qwen/Qwen2.5-Math-1.5B", "<|endoftext|>", CHATML, "base"),
        ("./model", "<|endoftext|>", CHATML, "base"),
        ("./Qwen3-8B-Base", "<|im_end|>", CHATML, "base"),
        ("./models--Qwen--Qwen3-8B-Base/snapshots/0a1b", "<|im_end|>", CHATML, "base"),
        ("someone/plain", "</s>", None, "base"),
        ("Qwen/Qwen3-1.7B", "<|im_end|>", CHATML, "chat"),
        ("someone/Qwen3-1.7B-Base-SFT", "<|endoftext|>", CHATML, "chat"),
        ("./base", "<|im_end|>", CHATML, "chat"),
        ("./run1-base", "<|im_end|>", CHATML, "chat"),
        ("./8b-base/tuned", "<|im_end|>", CHATML, "chat"),
        ("./gemma", "<eos>", "<start_of_turn>{{ messages }}<end_of_turn>", "chat"),
        ("./phi", "<|endoftext|>", "{{ messages }}<|end|>{{ eos_token }}", "chat"),
    ],
)
def test_auto_tells_base_models_from_chat_models(tmp_path, monkeypatch, caplog, name, end, chat_template, expected):
    monkeypatch.chdir(tmp_path)
    if name.startswith("./"):
        (tmp_path / name).mkdir(parents=True)
    with caplog.at_level(logging.INFO, "trl_zvp"):
        tokenizer = SimpleNamespace(name_or_path=name, eos_token=end, chat_template=chat_template)
        assert choose_template("auto", tokenizer) == expected
    assert f"prompt template '{expected}', as {name} " in caplog.text


def test_the_character_tokenizer_chats():
    assert choose_template("auto", character_tokenizer()) == "chat"
