"""The settings of an evaluation: the keywords of `evaluate_model`, and the flags of `trl-zvp eval`."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Any

from trl_zvp.errors import require_choice, require_count, require_number
from trl_zvp.store.sampling import Sampling

PathOrName = str | os.PathLike[str]
Function = str | Callable[..., object]  # itself, or its import path
PAPER_BENCHMARKS = ("minerva", "amc23", "math500", "aime24", "aime25", "olympiadbench")
# Those that say how a benchmark is read.
LAYOUT = ("problem_column", "answer_column", "damaged_latex", "options_count_from", "recipe_version")
READING = (*LAYOUT, "split", "config_name", "max_problems")
_OWN = "(as in training)"


def _flag(help: str | None = None, *aliases: str, default: object = None, **options: object) -> Any:
    return field(default=default, metadata={"aliases": aliases, "options": {"help": help, **options}})


@dataclass
class EvalConfig:
    """docs/evaluation.md explains each. A part of the task that is `None` is the one that the model trained with."""

    model_name_or_path: PathOrName = field(metadata={"options": {"help": "a model, an adapter or a checkpoint"}})
    benchmarks: PathOrName | Sequence[PathOrName] | None = _flag(
        "(the run's held-out data, or the paper's six)", "--eval_dataset_name", nargs="+", metavar="NAME_OR_FILE"
    )
    _: KW_ONLY
    output_dir: PathOrName | None = _flag("(eval/ in the model's folder)")
    sampling: str | Sampling | None = _flag("paper, or training for the run's own; the next four flags override it")
    num_samples: int | None = _flag("responses for each problem (8)", type=int, metavar="K")
    max_completion_length: int | None = _flag("(4096)", type=int)
    temperature: float | None = _flag("0 is greedy (1.0)", type=float)
    top_p: float | None = _flag("(0.7)", type=float)
    seed: int = _flag("of the sampling", default=0, type=int)

    split: str | None = _flag("of a saved or Hub data set (test, else validation)", "--dataset_test_split")
    config_name: str | None = _flag("of a Hub data set", "--dataset_config")
    max_problems: int | None = _flag("a fixed random subset of each benchmark", "--max_eval_problems", type=int)
    problem_column: str | None = _flag("(found by its name)")
    answer_column: str | None = _flag("(found by its name)")
    damaged_latex: str | None = _flag("mend or keep LaTeX that escapes have damaged")
    options_count_from: int | None = _flag("0 or 1, for an answer that is an option's index", type=int)
    recipe_version: int | None = None  # 1 reads the data as the first releases did

    prompt_template: str | list[dict[str, Any]] | None = _flag(f"chat, user, base, raw, or a text with fields {_OWN}")
    system_prompt: str | None = _flag()
    keep_chat_template: bool = _flag("send a text template as a user's message", default=False, type=bool)
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reward_funcs: Function | Sequence[Function] | None = _flag(_OWN, nargs="+", metavar="PATH")
    reward_model_name_or_path: str | None = _flag(_OWN)
    reward_weights: Sequence[float] | None = _flag(nargs="+", type=float)
    zvp_correctness_reward: str | list[str] | None = _flag("the reward that is reported", nargs="+", metavar="NAME")
    zvp_reward_threshold: float | None = _flag("a reward above it is right", type=float)
    tools: Sequence[Function] | None = _flag(_OWN, nargs="*", metavar="PATH")
    environment_factory: Function | Mapping[str, Function] | None = _flag(_OWN, metavar="PATH")
    max_tool_calling_iterations: int | None = _flag(type=int)

    batch_size: int | None = _flag("responses sampled at once (256 on a GPU, 32 on a CPU, 512 with vLLM)", type=int)
    dtype: str | None = _flag("(the model's own on a GPU, float32 on a CPU)")
    load_in_4bit: bool | dict[str, Any] | None = _flag(_OWN, type=bool)
    base_model: PathOrName | None = _flag("where an adapter's base model is (where it was in training)")
    model_revision: str | None = _flag()
    trust_remote_code: bool = _flag(default=False, type=bool)
    use_vllm: bool = _flag(default=False, type=bool)
    vllm_gpu_memory_utilization: float = _flag(default=0.85, type=float)

    def __post_init__(self) -> None:
        if self.dtype is not None:
            require_choice("dtype", self.dtype, ("auto", "bfloat16", "float16", "float32"))
        if isinstance(self.sampling, str):
            require_choice("sampling", self.sampling, ("paper", "training"))
        for name, count in self.given("num_samples", "max_completion_length", "batch_size").items():
            require_count(name, count)
        if self.temperature is not None:
            require_number("temperature", self.temperature, low=0)
        if self.top_p is not None:
            require_number("top_p", self.top_p, 1e-6, 1)

    def given(self, *names: str) -> dict[str, Any]:
        """Those of these settings that aren't `None`."""
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @property
    def model(self) -> str:
        return os.fspath(self.model_name_or_path)

    @property
    def folder(self) -> Path:
        model = Path(self.model)
        return Path(self.output_dir or (model if model.is_dir() else Path("runs", model.name)) / "eval")


def flags() -> list[tuple[tuple[str, ...], dict[str, Any]]]:
    """The names and the options of each flag, for argparse. A switch has the type `bool`."""
    marked = (setting for setting in fields(EvalConfig) if setting.metadata)
    return [((f"--{s.name}", *s.metadata.get("aliases", ())), dict(s.metadata["options"])) for s in marked]
