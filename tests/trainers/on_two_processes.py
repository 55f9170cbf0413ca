"""Run by test_processes.py on each of two gloo processes. Writes what it measured as JSON."""

import gc
import json
import sys
from pathlib import Path
from unittest import mock

from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from tests.heads.test_packing import assert_step_matches, linear_rows
from tests.reference import reference_change
from tests.support import (
    MIXED,
    RIGHT,
    TOKENIZER,
    WRONG,
    Script,
    even_first_token,
    make_trainer,
    parity,
    prompts_dataset,
    relative_error,
    settings,
    step_logs,
    tiny_model,
    weight_change,
    weights,
)
from tests.trainers.test_skipping import ADAM, as_if_vllm
from tests.trainers.test_supervised import HELD_OUT, staged
from trl_zvp import DynamicSamplingTrainer, GRESOTrainer, ZVPConfig, ZVPTrainer, math_reward, probe_model

HALVES = [1, 1, 0, 0]
ONE_BY_ONE = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
# name: the trainer, the groups, those of them that are trained on, and the responses on each process
CASES = {
    "cut group": (ZVPTrainer, [RIGHT, HALVES, WRONG], [0, 1, 2], 6),
    "cut tie": (ZVPTrainer, [MIXED, WRONG, RIGHT], [0, 1, 2], 6),
    "one rank without ties": (ZVPTrainer, [MIXED, MIXED, RIGHT, WRONG], [0, 1, 2, 3], 8),
    "ds": (DynamicSamplingTrainer, [RIGHT, HALVES, WRONG, WRONG, RIGHT, MIXED, MIXED, HALVES, MIXED], [1, 5, 6], 6),
    "zvp and greso": (ZVPTrainer, [WRONG, RIGHT, HALVES, MIXED], [0, 1, 2], 6),
    "zvp and fill": (ZVPTrainer, [RIGHT, WRONG, WRONG, WRONG, HALVES, RIGHT], [4, 0, 1], 6),
    "ngrpo": (ZVPTrainer, [RIGHT, HALVES, WRONG], [0, 1, 2], 6),
    "greso": (GRESOTrainer, [WRONG, RIGHT, MIXED, HALVES, WRONG, WRONG, WRONG, MIXED, RIGHT], [2, 3, 7], 6),
}
CHOICES = {
    "zvp and greso": {"prompt_selection": "greso"},
    "zvp and fill": {"tied_groups": "fill"},
    "ngrpo": {"advantage_rule": "ngrpo"},
}

# The second process holds only tied groups. With three responses cut off, a single one is left to run.
LOPSIDED, ONE_LEFT = (
    [MIXED, HALVES, RIGHT, WRONG],
    {"correctness": [MIXED, *[WRONG] * 3], "cut_off": {(0, 1), (0, 2), (0, 3)}},
)
TWICE = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "num_iterations": 2, "max_steps": 2}
# name: the script's arguments, the settings of both trainers, and ours alone
SKIPS = {
    "rows move": ({"correctness": LOPSIDED, "tool_mask": True}, {"loss_type": "grpo"}, {}),
    "rows move, vllm": (
        {"correctness": LOPSIDED},
        {"loss_type": "vespo", "vllm_importance_sampling_mode": "sequence_mask"},
        {},
    ),
    "padded": ({"correctness": LOPSIDED}, {"loss_type": "dr_grpo"}, {"pack_tokens": False}),
    "bnpo": ({"correctness": LOPSIDED}, {"loss_type": "bnpo"}, {}),
    "one row": (ONE_LEFT, {"mask_truncated_completions": True, "importance_sampling_level": "sequence"}, {}),
    "no row": ({"correctness": [WRONG] * 4}, ADAM, {}),
}


def skipping(folder, name):
    script, shared, own = Script(**SKIPS[name][0]), TWICE | {"learning_rate": 0.01} | SKIPS[name][1], SKIPS[name][2]
    prepare = as_if_vllm if "vllm" in name else lambda trainer, _: trainer
    # Before ours is built, which sets the seed anew: under "bnpo" the update depends on TRL's shuffle.
    expected = weight_change(prepare(make_trainer(folder, script, GRPOTrainer, GRPOConfig, **shared), script))
    ours = make_trainer(folder, script, advantage_rule="grpo", activation_checkpointing=False, **shared, **own)
    tokens = linear_rows(ours)
    return {"error": relative_error(weight_change(prepare(ours, script)), expected), "tokens": tokens}


def logs_with_an_idle_process(folder):
    """Beside those of GRPOTrainer on the one group that runs, given to each process."""
    changes = {"vllm_importance_sampling_mode": "sequence_truncate", "importance_sampling_level": "sequence"}
    script, alone = Script([MIXED, WRONG]), Script([MIXED])
    twice = {"train_dataset": Dataset.from_dict({"prompt": alone.prompts * 2})}
    changes |= {"per_device_train_batch_size": 4, "loss_type": "vespo"}
    ours = as_if_vllm(make_trainer(folder, script, advantage_rule="grpo", pack_tokens=False, **changes), script)
    stock = as_if_vllm(make_trainer(folder, alone, GRPOTrainer, GRPOConfig, extra=twice, **changes), alone)
    ours.train(), stock.train()
    return step_logs(ours) + step_logs(stock)


def after_an_evaluation(folder, how):
    """The error of an update on a model that was scored before it, by this trainer or by a probe."""
    script, model = Script(), tiny_model()
    changes = {"per_device_train_batch_size": 8}
    expected = reference_change(model, script.groups.values(), changes)
    if how == "probe":
        args = ZVPConfig(**settings(folder, **changes))
        probe_model(model, prompts_dataset(), parity, args, processing_class=TOKENIZER)
    trainer = make_trainer(folder, script, model=model, **changes)
    if how == "evaluate":
        trainer.evaluate(trainer.train_dataset)
    return relative_error(weight_change(trainer), expected)


def after_the_supervised_stage(folder):
    """The weights after the stage alone and after RL. Each process has other worked responses in an update."""
    data = prompts_dataset(16).add_column("worked", [str(row) for row in range(16)])
    found = []
    for rate in (0.0, 0.1):
        trainer = staged(folder, data, HELD_OUT, even_first_token, sft_steps=1, learning_rate=rate)
        found.append(weight_change(trainer).tolist())
    return found


def error_under_fsdp2(folder, tied, script=None, **changes):
    """accelerate offers FSDP only on a GPU, so its state is told otherwise. No other trainer can follow."""
    script, start = script or Script([RIGHT, HALVES, WRONG, MIXED]), AcceleratorState.__init__
    changes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2} | changes
    model = tiny_model(tie_word_embeddings=tied)
    expected, plugin = reference_change(model, script.groups.values(), changes), []

    def start_sharded(state, *args, **kwargs):
        start(state, *args, **kwargs)
        plugin.extend(filter(None, [kwargs.get("fsdp_plugin")]))
        if plugin:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, plugin[-1]

    with mock.patch.object(AcceleratorState, "__init__", start_sharded):
        fsdp = {"version": 2, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
        trainer = make_trainer(folder, script, model=model, fsdp=True, fsdp_config=fsdp, **changes)
        error = relative_error(weight_change(trainer), expected)
    assert (trainer.entropy_backend, type(model.lm_head.weight).__name__) == ("liger", "DTensor")
    return error


def main(folder):
    measured = {"grades": math_reward(["\\boxed{0.5}", "\\boxed{2}"], ["1/2"] * 2)}
    for backend in ("liger", "trl"):
        for name, (trainer_class, groups, kept, rows) in CASES.items():
            script = Script(groups)
            changes = {"per_device_train_batch_size": rows // 2, "gradient_accumulation_steps": 2} | CHOICES.get(
                name, {}
            )
            trainer = make_trainer(folder / "run", script, trainer_class, entropy_backend=backend, **changes)
            expected = reference_change(tiny_model(), [script.groups[script.prompts[row]] for row in kept], changes)
            error = relative_error(weight_change(trainer), expected)
            measured[f"{name}, {backend}"] = {"error": error, "log": step_logs(trainer)[0]}

        # One process has a micro-batch that is masked throughout.
        lora = assert_step_matches(folder / "run", lora=True, entropy_backend=backend, **ONE_BY_ONE)
        together = assert_step_matches(
            folder / "run", lora=True, entropy_backend=backend, per_device_train_batch_size=4
        )
        measured[f"lora, {backend}"] = [lora.entropy_backend, together.entropy_backend]

    def run(checkpoint, trainer_class, **choices):
        trainer = make_trainer(
            folder / "resumed", None, trainer_class, max_steps=3, save_strategy="steps", save_steps=1, **choices
        )
        trainer.train(checkpoint)
        return weights(trainer.model)

    measured["resume error"] = [
        relative_error(run(None, kind, **choices), run(str(folder / "resumed" / "checkpoint-1"), kind, **choices))
        for kind, choices in [
            (GRESOTrainer, {}),
            (ZVPTrainer, CHOICES["zvp and greso"]),
            (ZVPTrainer, CHOICES["zvp and fill"]),
        ]
    ]
    measured |= {f"skips, {name}": skipping(folder / "run", name) for name in SKIPS}
    measured["idle logs"] = logs_with_an_idle_process(folder / "run")
    measured["scored first"] = [after_an_evaluation(folder / "run", how) for how in ("evaluate", "probe")]
    measured["supervised"] = after_the_supervised_stage(folder / "run")
    measured["fsdp2"] = [error_under_fsdp2(folder / "run", tied) for tied in (False, True)]
    measured["fsdp2, skips"] = [
        error_under_fsdp2(folder / "run", False, Script(LOPSIDED), advantage_rule="grpo", pack_tokens=packs, **TWICE)
        for packs in (True, False)
    ]
    (folder / f"{trainer.accelerator.process_index}.json").write_text(json.dumps(measured))


if __name__ == "__main__":
    gc.freeze()  # each call of `train` collects garbage, which is slow among so many imported objects
    main(Path(sys.argv[1]))
