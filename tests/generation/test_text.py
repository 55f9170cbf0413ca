"""The model gets the prompt that was meant, and the rewards read what it answered."""

import copy

import pytest
import torch
from datasets import Dataset
from tokenizers import processors
from transformers import GenerationMixin

from tests.support import EOS, TOKENIZER, make_trainer, step_logs, tiny_model
from trl_zvp import math_reward
from trl_zvp.data.templates import TEMPLATES, make_prompt
from trl_zvp.generation.limits import next_problem

CHAT = "{% for m in messages %}({{ m.role }}){{ m.content }};{% endfor %}{{ '(assistant)' if add_generation_prompt }}"
RENDERED = "<|im_start|>user\n3+4<|im_end|>\n<|im_start|>assistant\n"
ASK = [{"role": "user", "content": "3+4"}]


def trainer_for(folder, prompt, special=(), **changes):
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.add_special_tokens({"bos_token": "<s>", "additional_special_tokens": list(special)})
    tokenizer.chat_template = CHAT
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    data = Dataset.from_list([{"prompt": prompt, "problem": "3+4", "solution": "7"}] * 4)
    extra = {"train_dataset": data, "processing_class": tokenizer, "reward_funcs": math_reward}
    model = tiny_model(vocab_size=len(tokenizer))
    return make_trainer(folder, model=model, extra=extra, max_completion_length=99, **changes), tokenizer


def always_say(monkeypatch, ids):
    def generate(self, input_ids, **_):
        return torch.cat([input_ids, torch.tensor(ids).expand(len(input_ids), -1)], dim=1)

    monkeypatch.setattr(GenerationMixin, "generate", generate)


@pytest.mark.parametrize(
    ("prompts", "expected"),
    [
        ([[{"role": "user", "content": RENDERED}]], [f"<s>{RENDERED}"]),
        (["<s>Hi", "Hi"], ["<s>Hi", "<s>Hi"]),
        ([[*ASK, {"role": "assistant", "content": "It is"}]], ["(user)3+4;(assistant)It is"]),
        (
            [ASK, [*ASK, {"role": "assistant", "content": "So"}]],
            ["(user)3+4;(assistant)", "(user)3+4;(assistant)So"],
        ),
    ],
)
def test_the_prompt_has_one_bos_and_a_last_assistant_turn_goes_on(tmp_path, prompts, expected):
    trainer, tokenizer = trainer_for(tmp_path, prompts[0])
    assert [tokenizer.decode(ids) for ids in trainer._generate(prompts)[0]] == expected


HARMONY = ["<|start|>", "<|end|>", "<|message|>", "<|channel|>"]
THINKS, ANSWERS = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("special", "opening", "closing"),
    [
        (HARMONY, THINKS, ANSWERS),
        (["[THINK]", "[/THINK]"], "[THINK]", "[/THINK]"),
        (["<think>", "</think>"], "<think>", "</think>"),
    ],
)
@pytest.mark.parametrize("form", ["chat", "text", "prefilled", "prefilled text"])
def test_reasoning_between_special_tokens_is_not_the_answer(tmp_path, monkeypatch, special, opening, closing, form):
    prefilled = [*ASK, {"role": "assistant", "content": opening}]
    prompt = {"chat": ASK, "text": "3+4", "prefilled": prefilled, "prefilled text": f"3+4\n{opening}"}[form]
    trainer, tokenizer = trainer_for(tmp_path, prompt, special)
    start = "" if "prefilled" in form else opening
    for said, reward in [("\\boxed{7}, or", 0), (f"\\boxed{{7}}{closing}8", 0), (f"Easy.{closing}Answer: 7", 1)]:
        always_say(monkeypatch, tokenizer.encode(start + said, add_special_tokens=False))
        rollouts = trainer.sample_groups(trainer.train_dataset.take(1))
        assert rollouts.correctness.unique().tolist() == [reward]
    if isinstance(prompt, list):
        expected = {"role": "assistant", "reasoning_content": "Easy.", "content": "Answer: 7"}
        assert rollouts.episodes[0][0].completion == [expected]


@pytest.mark.parametrize(
    ("template", "stop"),
    [
        (TEMPLATES["base"], "\nProblem:"),
        ("Be brief.\n### Question:\n{problem}\n### Answer:", "\n### Question:"),
        ("Numbers: {nums}\nTarget: {target}", None),
        ("What is {a}+{b}?", None),
        (TEMPLATES["chat"], None),
    ],
)
def test_only_a_label_for_a_whole_problem_ends_a_response(template, stop):
    assert next_problem(template) == stop


def test_a_base_model_is_graded_and_trained_as_far_as_its_next_problem(tmp_path, monkeypatch):
    trainer, tokenizer = trainer_for(tmp_path, make_prompt("3+4", TEMPLATES["base"]), mask_truncated_completions=True)
    own = tokenizer.encode(" \\boxed{7}.\n\nProblem:", add_special_tokens=False)
    always_say(monkeypatch, own + tokenizer.encode(" 1+4?\nSolution: \\boxed{5}", add_special_tokens=False))
    trainer.train()
    (log,), batch = step_logs(trainer), trainer._buffered_inputs[0]
    assert (log["accuracy"], log["completions/clipped_ratio"]) == (1, 0)
    assert batch["completion_ids"][0].tolist() == [*own, EOS]
    assert (batch["completion_mask"] * batch["tool_mask"])[0].tolist() == [1] * len(own) + [0]


def test_decoding_stops_soon_after_a_stop_string(tmp_path):
    trainer, steps = make_trainer(tmp_path, top_k=1, max_completion_length=40), []
    whole = trainer._generate(["Hi"])[1][0]
    trainer.args.generation_kwargs = {"stop": TOKENIZER.decode(whole[1:3])}
    trainer.model.register_forward_hook(lambda *_: steps.append(1))
    assert (len(whole), trainer._generate(["Hi"])[1], len(steps)) == (40, [whole[:3]], 8)


@pytest.mark.parametrize(
    "own", [{"min_p": 0.5}, {"num_beams": 2}, {"no_repeat_ngram_size": 1, "suppress_tokens": [60]}]
)
def test_only_the_end_tokens_of_the_models_generation_config_count(tmp_path, own):
    def sample(settings, **changes):
        model = tiny_model()
        model.generation_config.update(do_sample=True, **settings)
        trainer = make_trainer(tmp_path, model=model, **changes)
        responses = trainer._generate(["Hi"] * 16)[1]
        assert all(getattr(model.generation_config, name) == value for name, value in settings.items())
        return responses

    assert sample({}) == sample(own) != sample(own, use_model_generation_config=True)
