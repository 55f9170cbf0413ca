"""For the same weights, rows and sampling, rewards get the same arguments and give the same scores everywhere."""

import asyncio
import json
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, TrainerCallback

from examples.vault import Vault, lookup
from tests.agents import act_as_an_agent, agent_tokenizer, save_agent
from tests.evaluation.test_evaluate import samples
from tests.support import TOKENIZER, make_trainer, settings, step_logs, tiny_model, weight_change
from trl_zvp import InputError, ZVPConfig, ZVPTrainer, evaluate_model, probe_model
from trl_zvp.cli import main

OWNERS = ["ada", "bo", "cy", "di"]
ROWS = [{"prompt": [{"role": "user", "content": f"Open that of {o}."}], "owner": o, "size": len(o)} for o in OWNERS]
TEXTS = [row | {"prompt": f" Of {row['owner']}: "} for row in ROWS]
SEEN = []
LIMIT = asyncio.Semaphore(1)


def watch(trainer_state, log_extra, log_metric, environments=(), **columns):
    """Keeps every argument, response by response."""
    assert trainer_state.max_steps == 1
    columns |= {"opened": [each.get_reward() for each in environments]} if environments else {}
    SEEN.extend(
        json.dumps(dict(zip(columns, row, strict=True)), sort_keys=True) for row in zip(*columns.values(), strict=True)
    )
    return [0.0] * len(columns["prompts"])


def correct(completion_ids, size, **_):
    return [float((len(ids) + ids[0] + n) % 2) for ids, n in zip(completion_ids, size, strict=True)]


def sometimes_none(completions, owner, **_):
    return [None if name == "di" or (name, i % 4) == ("bo", 0) else float(i % 4 < 2) for i, name in enumerate(owner)]


def graded(completion_ids, **_):
    return [ids[0] / 200 for ids in completion_ids]


def always(completions, **_):
    return [1.0] * len(completions)


async def limited(completion_ids, **_):
    async def one(ids):
        async with LIMIT:
            await asyncio.sleep(0)
            return float(ids[0] % 2)

    return await asyncio.gather(*map(one, completion_ids))


# name: the rows, the trainer's arguments, and its settings
TASKS = {
    "text": (TEXTS, {"reward_funcs": [correct]}, {}),
    "thinking off": (ROWS, {"reward_funcs": [correct]}, {"chat_template_kwargs": {"enable_thinking": False}}),
    "some None": (TEXTS, {"reward_funcs": [sometimes_none]}, {"zvp_correctness_reward": "sometimes_none"}),
    "graded": (TEXTS, {"reward_funcs": [graded]}, {"zvp_correctness_reward": "graded"}),
    "threshold": (TEXTS, {"reward_funcs": [graded]}, {"zvp_correctness_reward": "graded", "zvp_reward_threshold": 0.2}),
    "no correctness reward": (TEXTS, {"reward_funcs": [always]}, {}),
    "weights": (TEXTS, {"reward_funcs": [limited, always]}, {"reward_weights": [1.0, 0.0, 0.0]}),
    "reward model": (ROWS, {"reward_funcs": ["judge"]}, {"zvp_correctness_reward": "judge"}),
    "end token": (TEXTS, {"reward_funcs": [correct]}, {"temperature": 0.5, "repetition_penalty": 2.0}),
    "parsed": (ROWS, {"reward_funcs": [correct], "tools": []}, {}),
    "tool": (ROWS, {"reward_funcs": [correct], "tools": [lookup]}, {}),
    "environment": (ROWS, {"tools": [lookup], "environment_factory": Vault}, {"zvp_correctness_reward": "Vault"}),
    "one turn": (ROWS, {"tools": [lookup], "environment_factory": Vault}, {"max_tool_calling_iterations": 1}),
}


def arguments_seen(call):
    SEEN.clear()
    return call(), sorted(SEEN)


@pytest.mark.parametrize("name", TASKS)
def test_the_same_arguments_and_scores_everywhere(tmp_path, monkeypatch, name):
    rows, given, changes = TASKS[name]
    monkeypatch.chdir(tmp_path)
    save_agent("model")
    AutoModelForSequenceClassification.from_config(tiny_model(num_labels=1).config).save_pretrained("judge")
    TOKENIZER.save_pretrained("judge")
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    monkeypatch.setattr("trl_zvp.store.record.source_digest", lambda _: None)  # it would read this file's imports
    if "tools" in given:
        act_as_an_agent(monkeypatch)
    given = given | {"reward_funcs": [*given.get("reward_funcs", ()), watch], "processing_class": agent_tokenizer()}
    if name == "end token":
        given["processing_class"].eos_token = "e"
    # The likeliest token, so that every path samples the same responses. The weights stay as they are.
    changes = {"top_k": 1, "learning_rate": 0.0, "max_completion_length": 200 if "tools" in given else 8} | changes
    data = Dataset.from_list(rows)

    def build(output_dir="run", **more):
        args = ZVPConfig(**settings(output_dir, **changes | more))
        return ZVPTrainer("model", args=args, train_dataset=data, eval_dataset=data, **given)

    trainer = build()
    _, in_training = arguments_seen(trainer.train)
    metrics, in_evaluation = arguments_seen(trainer.evaluate)
    trainer.save_model()
    results, in_eval = arguments_seen(lambda: evaluate_model("run", "rows.jsonl", sampling="training"))
    probe, in_probe = arguments_seen(lambda: probe_model("model", data, args=trainer.args, **given))
    _, in_rounds = arguments_seen(build("rounds", tied_groups="fill", fill_after_rounds=1).train)
    _, in_compare = arguments_seen(lambda: trainer.sample_groups(data))  # as compare and tune score

    assert len(in_training) == 16
    assert in_training == in_evaluation == in_eval == in_probe == in_rounds == in_compare
    if name in ("graded", "reward model"):
        scores = [results["mean"]["reward"], metrics[f"eval_rewards/{changes['zvp_correctness_reward']}/mean"]]
    else:
        scores = [results["mean"]["acc@4"], metrics["eval_acc@4"]]
        assert results["mean"]["pass@2"] == pytest.approx(metrics["eval_pass@2"])
        assert probe.accuracy == step_logs(trainer)[0]["accuracy"] == metrics["eval_accuracy"] == scores[0]
    assert scores[0] == pytest.approx(scores[1])

    expected = {
        "some None": (1 / 2 + 1 / 3 + 1 / 2) / 3,
        "no correctness reward": 0,
        "environment": 3 / 8,
        "one turn": 0,
    }
    assert scores[0] == pytest.approx(expected.get(name, scores[0]))
    calls = {"tool": 3 / 8, "environment": 11 / 8, "one turn": 1}
    assert results["details"]["rows"].get("tool_calls") == calls.get(name) == metrics.get("eval_tools/call_frequency")
    assert any("reasoning_content" in seen for seen in in_eval) or name not in ("parsed", "tool", "environment")


def test_a_group_holds_its_tokens(tmp_path):
    trainer = make_trainer(tmp_path, extra={"reward_funcs": graded})
    rollouts = trainer.sample_groups(trainer.train_dataset).select(torch.tensor([5, 2]))
    assert [[episode.token_ids[0] / 200 for episode in group] for group in rollouts.episodes] == pytest.approx(
        rollouts.correctness.numpy()
    )
    assert all(len({tuple(episode.prompt_ids) for episode in group}) == 1 for group in rollouts.episodes)


@pytest.mark.parametrize("rule", ["zvp", "ngrpo", "maxrl"])
@pytest.mark.parametrize("in_place", [False, True])
def test_weights_that_a_callback_changes(tmp_path, problem_file, rule, in_place):
    class TurnOn(TrainerCallback):
        def on_step_begin(self, *_, **__):
            trainer.reward_weights = trainer.reward_weights if in_place else trainer.reward_weights.clone()
            trainer.reward_weights[1] = 0.5

    changes, wasted = [], []
    for weight in (0.5, 0.0):
        extra = {"reward_funcs": [always, graded], "callbacks": [TurnOn()]}
        trainer = make_trainer(tmp_path, extra=extra, reward_weights=[1.0, weight], advantage_rule=rule)
        changes.append(weight_change(trainer))
        wasted.append(step_logs(trainer)[0]["groups/frac_wasted_tokens"])
    assert torch.equal(*changes) and wasted == [0, 0]
    trainer.save_model()
    evaluate_model(tmp_path, problem_file, num_samples=2, max_completion_length=2)
    assert all(s["reward"] == pytest.approx(1 + s["rewards"]["graded"] / 2) for s in samples(tmp_path / "eval"))


@pytest.mark.parametrize(("folder", "step"), [("run", 3), ("run/checkpoint-2", 2), ("elsewhere", 3)])
def test_rewards_see_the_state_of_the_saved_model(tmp_path, problem_file, folder, step):
    def progress(completions, trainer_state, **_):
        return [trainer_state.global_step / trainer_state.max_steps] * len(completions)

    changes = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2}
    trainer = make_trainer(tmp_path / "run", extra={"reward_funcs": progress}, **changes)
    trainer.train()
    trainer.save_model()
    trainer.save_model(tmp_path / "elsewhere")
    evaluate_model(tmp_path / folder, problem_file, reward_funcs=progress, num_samples=1, max_completion_length=1)
    assert samples(tmp_path / folder / "eval")[0]["reward"] == pytest.approx(step / 3)


def test_the_best_reward_of_training_decides_what_is_right(tmp_path, problem_file):
    def points(completions, solution=None, **_):
        return [i % (2 if solution else 3) for i in range(len(completions))]

    trainer = make_trainer(tmp_path, extra={"reward_funcs": points})
    trainer.train()
    trainer.save_model()
    assert evaluate_model(tmp_path, problem_file, reward_funcs=points, max_completion_length=1)["mean"] == {
        "reward": 0.5
    }


def test_an_evaluation_leaves_a_trainer_as_it_was(tmp_path, model_dir, problem_file, monkeypatch):
    expected = weight_change(make_trainer(tmp_path, bf16=True))
    trainer = make_trainer(tmp_path, bf16=True)
    with torch.random.fork_rng(), monkeypatch.context() as launched:
        launched.setenv("WORLD_SIZE", "2")  # as on the main process of two
        evaluate_model(model_dir, problem_file, output_dir=tmp_path / "eval", max_completion_length=1)
    assert trainer.accelerator.mixed_precision == "bf16"
    assert torch.equal(weight_change(trainer), expected)


def test_what_a_folder_cant_bring_back_is_refused_by_name(tmp_path, monkeypatch):
    class Safe(Vault):
        pass

    def find(owner: str) -> str:
        return lookup(owner)

    find.__doc__ = lookup.__doc__
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text(json.dumps(ROWS[0]))
    given = {"tools": [find], "environment_factory": Safe, "reward_funcs": lambda **given: always(**given)}
    ZVPTrainer(
        save_agent("m"), args=ZVPConfig(**settings("run")), train_dataset=Dataset.from_list(ROWS), **given
    ).save_model()
    names = "the reward function <lambda>, the tool find, the environment Safe"
    with pytest.raises(InputError, match=f"{names}.*--reward_funcs and --tools and --environment_factory"):
        evaluate_model("run", "rows.jsonl")
    assert evaluate_model("run", "rows.jsonl", max_completion_length=1, **given)["settings"]["tools"] == [
        "find",
        "Safe",
    ]


def test_each_score_says_how_it_was_sampled(tmp_path, problem_file, capsys):
    make_trainer(
        tmp_path, extra={"reward_funcs": always}, top_k=5, temperature=0.9, num_generations_eval=2
    ).save_model()
    command = ["eval", "--model_name_or_path", str(tmp_path), "--benchmarks", problem_file]
    for folder, (more, shown) in enumerate(
        [
            (["--max_completion_length", "2"], "8 samples a problem, temperature 1.0, top_p 0.7, at most 2 tokens"),
            (["--sampling", "training"], "2 samples a problem, temperature 0.9, top_p 1.0, top_k 5, at most 10 tokens"),
            (["--sampling", "training", "--top_p", "0.7"], "2 samples a problem, temperature 0.9, top_p 0.7, top_k 5,"),
        ]
    ):
        assert main([*command, "--output_dir", str(tmp_path / str(folder)), *more]) == 0
        assert f"Sampling: {shown}" in capsys.readouterr().out
        assert main(["report", str(tmp_path / str(folder)), "--output_dir", str(tmp_path)]) == 0
        assert shown in (tmp_path / "report.html").read_text()
