"""A response that is cut off inside reasoning which its prompt opened has no answer."""

from pathlib import Path

import pytest
import trl
from trl.chat_template_utils import add_response_schema, parse_response

from benchmarks.characters import character_tokenizer
from trl_zvp import InputError, math_reward
from trl_zvp.grading.extract import opens_think
from trl_zvp.grading.reward import grade_answers

CUT_OFF, FINISHED = "Perhaps \\boxed{8}, but let me", "It fits.\n</think>\n\n\\boxed{8}"
USER = {"role": "user", "content": "What is 3 + 5?"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<|im_start|>assistant\n<think>\n", True),
        ("Reason between <think> and </think>.\nUser: 3 + 5?\nAssistant: <think>", True),
        ("3 + 5?\n<think>\nOkay, so", True),
        ("3 + 5? <think> Let me see.", True),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", False),
        ("Reason between <think> and </think>. 3 + 5?", False),
        ("Start with a <think> tag. 3 + 5?", False),
        ("First write:\n<think><|im_end|>\n<|im_start|>assistant\n", False),
        ("3 + 5?", False),
    ],
)
def test_opens_think(text, expected):
    assert opens_think(text) is expected


@pytest.mark.parametrize(
    ("prompt", "cut_off_score"),
    [
        ("3 + 5?\n<think>\n", 0),
        ([USER, {"role": "assistant", "content": "<think>\n"}], 0),
        ([USER, {"role": "assistant", "content": [{"type": "text", "text": "<think>"}]}], 0),
        ("3 + 5?", 1),
        ([USER], 1),
        ([{"role": "user", "content": "<think>"}], 1),
        ([USER, {"role": "assistant", "content": "<think>"}, USER], 1),
    ],
)
def test_the_prompt_is_read(prompt, cut_off_score):
    assert math_reward([CUT_OFF, FINISHED], ["8"] * 2, prompts=[prompt] * 2) == [cut_off_score, 1]


def test_the_trainer_says_what_the_template_opened():
    completions, opened = [CUT_OFF, CUT_OFF, FINISHED], [True, False, True]
    assert math_reward(completions, ["8"] * 3, prompts=[[USER]] * 3, prompt_opens_think=opened) == [0, 1, 1]
    assert [grade.answer for grade in grade_answers(completions, ["8"] * 3, opened)] == [None, "8", "8"]


def test_an_unreadable_gold_answer_is_still_none():
    assert math_reward([CUT_OFF], [""], prompt_opens_think=[True]) == [None]


@pytest.mark.parametrize("opened", [True, [True]])
def test_each_completion_needs_its_flag(opened):
    with pytest.raises(InputError, match="a bool for each of the 2"):
        math_reward([CUT_OFF, FINISHED], ["8"] * 2, prompt_opens_think=opened)


@pytest.mark.parametrize("template", ["qwen3_5_think", "qwen3_thinking_2507", "glm4_7", "nemotron_3_nano"])
def test_responses_as_trl_parses_them(template):
    path = Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja"
    if not path.exists():
        pytest.skip(f"TRL {trl.__version__} has no such template")
    tokenizer = character_tokenizer()
    tokenizer.chat_template = path.read_text()
    tokenizer = add_response_schema(tokenizer)
    prompt = tokenizer.apply_chat_template([USER], add_generation_prompt=True, tokenize=False)
    texts = [CUT_OFF, FINISHED]
    parsed = [[parse_response(tokenizer, tokenizer.encode(text), prefix=tokenizer.encode(prompt))] for text in texts]
    assert math_reward(parsed, ["8"] * 2, prompt_opens_think=[opens_think(prompt)] * 2) == [0, 1]
