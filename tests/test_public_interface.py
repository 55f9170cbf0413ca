"""What programs are written against. These may gain optional parts, and may lose nothing."""

import dataclasses
import inspect
import subprocess
import sys

import pytest
from trl import GRPOConfig, GRPOTrainer

import trl_zvp
from trl_zvp.recipe import TaskArguments

SIGNATURES = {
    "zvp_advantages": "entropy, mask, signs, *, alpha=0.1, positive_weight=1.0, negative_weight=1.0, "
    "shaping='asymmetric', entropy_peak='response'",
    "classify_groups": "rewards, threshold=0.0",
    "group_signs": "rewards, threshold=0.0",
    "math_reward": "completions, solution, **kwargs",
    "load_problems": "source, *, template='chat', split=None, config_name=None, problem_column=None, "
    "answer_column=None, max_problems=None, seed=0, deduplicate=None, math_answers=True",
    "evaluate_model": "model_name_or_path, benchmarks=('minerva', 'amc23', 'math500', 'aime24', 'aime25', "
    "'olympiadbench'), *, output_dir=None, num_samples=8, temperature=1.0, top_p=0.7, max_completion_length=4096, "
    "prompt_template=None, problem_column=None, answer_column=None, split=None, max_problems=None, seed=0, "
    "batch_size=None, dtype=None, use_vllm=False, vllm_gpu_memory_utilization=0.85",
    "probe_model": f"model, train_dataset, reward_funcs={trl_zvp.math_reward!r}, args=None, *, max_problems=32, "
    "**trainer_arguments",
    "write_report": "runs, output_dir='report'",
    "token_html": "sample",
    "push_run": "run, hub_model_id, *, private=None, token=None",
    "LiveCurves": "seconds=2.0",
    "arithmetic_problems": "seed, held_out, chat=False",
    "last_number_reward": "completions, solution, **_",
}
SHARED = {"zvp_correctness_reward": None, "zvp_reward_threshold": 0.0, "entropy_backend": "auto", "max_rollouts": None}
SHARED |= {"pack_tokens": True, "merge_adapter_for_sampling": False}
FIELDS = {
    "MonitoredGRPOConfig": SHARED,
    "ZVPConfig": SHARED
    | {"zvp_alpha": 0.1, "zvp_positive_weight": 1.0, "zvp_negative_weight": 1.0}
    | {"zvp_shaping": "asymmetric", "zvp_entropy_peak": "response"},
    "DynamicSamplingConfig": SHARED | {"max_sampling_rounds": 100},
    "GRESOConfig": SHARED
    | {"max_sampling_rounds": 100, "greso_p_easy": 0.5, "greso_p_hard": 0.5, "greso_p_step": 0.01}
    | {"greso_target_easy": 1 / 12, "greso_target_hard": 1 / 6, "greso_min_round_size": None},
}
TRAINERS = ["ZVPTrainer", "MonitoredGRPOTrainer", "DynamicSamplingTrainer", "GRESOTrainer"]


def test_every_export_is_pinned():
    others = ["GroupKind", "InputError", "SamplingLimitError", "ZVPWarning"]
    assert trl_zvp.__all__ == sorted([*SIGNATURES, *FIELDS, *TRAINERS, *others])
    assert [getattr(trl_zvp, name).__name__ for name in trl_zvp.__all__] == trl_zvp.__all__


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(getattr(trl_zvp, name)).parameters.values()]
    assert str(inspect.Signature(parameters)) == f"({SIGNATURES[name]})"


@pytest.mark.parametrize("name", FIELDS)
def test_config_fields(name):
    config_class = getattr(trl_zvp, name)
    own = [f for f in dataclasses.fields(config_class) if f.name not in GRPOConfig.__dataclass_fields__]
    assert issubclass(config_class, GRPOConfig)
    assert {f.name: f.default for f in own} == FIELDS[name]


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_takes_grpos_arguments(name):
    assert issubclass(getattr(trl_zvp, name), GRPOTrainer)
    assert inspect.signature(getattr(trl_zvp, name).__init__) == inspect.signature(GRPOTrainer.__init__)


def test_config_file_keys():
    assert list(TaskArguments.__dataclass_fields__) == [
        *("method", "dataset_name", "dataset_config", "dataset_train_split", "eval_dataset_name", "dataset_test_split"),
        *("problem_column", "answer_column", "prompt_template", "max_problems", "max_eval_problems", "deduplicate"),
        "reward_funcs",
    ]


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import trl_zvp.cli; trl_zvp.cli.build_parser().format_help()", "torch vllm matplotlib"),
        ("import trl_zvp.grading.worker, trl_zvp.grading.compare; from trl_zvp import math_reward", "torch"),
        ("from trl_zvp import zvp_advantages", "trl transformers"),
    ],
)
def test_light_imports(code, absent):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    loaded = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert "trl_zvp" in loaded
    assert not set(loaded) & set(absent.split())
