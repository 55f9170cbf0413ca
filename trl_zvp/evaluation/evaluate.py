"""`trl-zvp eval`: Acc@K and Pass@K, or the mean reward, of a model, an adapter or a checkpoint."""

import itertools
import logging
import os
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import BitsAndBytesConfig, set_seed

from trl_zvp.data.context import context_size, encode, require_fit
from trl_zvp.data.sources import hub_source
from trl_zvp.data.templates import Template
from trl_zvp.errors import InputError, ZVPWarning, require_choice, require_count, require_number
from trl_zvp.evaluation.benchmarks import Benchmark, Source, by_name, read_benchmarks
from trl_zvp.evaluation.regrading import keep_graded, require_same_rewards
from trl_zvp.evaluation.results import summarise
from trl_zvp.evaluation.scorer import as_samples, build_scorer, judged_again, state_of
from trl_zvp.evaluation.trained_task import task_for, training_sampling
from trl_zvp.generation.cache import scoring_rows
from trl_zvp.generation.limits import Limits
from trl_zvp.generation.vllm import VLLMEngine
from trl_zvp.grading.reward import math_reward
from trl_zvp.store.files import GRADED, RESULTS, Record
from trl_zvp.store.loading import SavedModel
from trl_zvp.store.sample_log import SampleLog, stored_benchmarks
from trl_zvp.store.sampling import Sampling
from trl_zvp.store.saved_models import saved_update, weights_digest
from trl_zvp.store.writing import sole_writer
from trl_zvp.task import JUDGING, REWARDS, ROLES, SETTINGS, Task
from trl_zvp.trainers.hooks.sampling import SamplingHooks, by_itself

logger = logging.getLogger(__name__)

PAPER_BENCHMARKS = ("minerva", "amc23", "math500", "aime24", "aime25", "olympiadbench")
_FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
# Objects of their own, so that a default can be told from an equal value that the caller gave.
_PAPER = {name: type("Default", (type(x),), {})(x) for name, x in list(asdict(Sampling()).items())[:4]}


def evaluate_model(
    model_name_or_path: Source,
    benchmarks: Source | Sequence[Source] = PAPER_BENCHMARKS,
    *,
    output_dir: Source | None = None,
    num_samples: int = _PAPER["num_samples"],
    temperature: float = _PAPER["temperature"],
    top_p: float = _PAPER["top_p"],
    max_completion_length: int = _PAPER["max_completion_length"],
    prompt_template: Template | None = None,
    problem_column: str | None = None,
    answer_column: str | None = None,
    split: str | None = None,
    max_problems: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    dtype: str | None = None,
    use_vllm: bool = False,
    vllm_gpu_memory_utilization: float = 0.85,
    config_name: str | None = None,
    reward_funcs: Any = None,
    reward_model_name_or_path: str | None = None,
    reward_weights: Sequence[float] | None = None,
    zvp_correctness_reward: str | list[str] | None = None,
    zvp_reward_threshold: float | None = None,
    system_prompt: str | None = None,
    keep_chat_template: bool = False,
    chat_template: str | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    load_in_4bit: bool | dict[str, Any] | None = None,
    model_revision: str | None = None,
    trust_remote_code: bool = False,
    sampling: str | Sampling = "paper",
    tools: Any = None,
    environment_factory: Any = None,
    max_tool_calling_iterations: int | None = None,
    base_model: Source | None = None,
) -> dict[str, Any]:
    """Sample, score, and write `samples.jsonl` and `results.json`. Returns the latter's content.

    The prompt, the rewards and the tools are by default those that the model trained with. Called again with the same
    `output_dir` and settings, it goes on where it stopped. docs/evaluation.md explains each argument.
    """
    given, model = dict(locals()), os.fspath(model_name_or_path)
    # vLLM's worker can't start once this process has asked for CUDA.
    dtype = dtype or ("auto" if use_vllm or torch.accelerator.is_available() else "float32")
    require_choice("dtype", dtype, ("auto", "bfloat16", "float16", "float32"))
    require_count("num_samples", num_samples)
    require_count("max_completion_length", max_completion_length)
    require_count("batch_size", 1 if batch_size is None else batch_size)
    require_number("temperature", temperature, low=0)
    require_number("top_p", top_p, 1e-6, 1)
    base_model = os.fspath(base_model or "") or None
    saved = SavedModel(model, model_revision, trust_remote_code, base_model)
    setup, is_local = saved.setup, Path(model).is_dir()
    folder = Path(output_dir or (Path(model, "eval") if is_local else Path("runs", Path(model).name, "eval")))
    if not isinstance(sampling, Sampling):
        require_choice("sampling", sampling, ("paper", "training"))
        sampling = Sampling() if sampling == "paper" else training_sampling(model, setup, use_vllm)
    sampling = replace(sampling, **{name: given[name] for name in _PAPER if given[name] is not _PAPER[name]})

    task = Task.from_setup(setup)
    reading = {
        name: given[name] for name in ("split", "problem_column", "answer_column", "config_name", "max_problems")
    }
    sources, reading = _sources(model, task, benchmarks, reading)
    on_mathematics = all(hub_source(os.fspath(source)) for source in sources)
    task = task_for(model, task, {name: given[name] for name in (*ROLES, *SETTINGS)}, on_mathematics, folder)
    tokenizer = saved.tokenizer()
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    template, data = read_benchmarks(
        sources, reading, task, tokenizer, prompt_template, system_prompt, keep_chat_template
    )

    chat_options = task.settings.get("chat_template_kwargs") or {}
    context = context_size(saved.config())
    for each in data:
        prompts = zip(each.problems.rows, (example["prompt"] for example in each.examples), strict=True)
        require_fit(each.source, prompts, tokenizer, chat_options, context)
    is_chat = any(not isinstance(each.examples[0]["prompt"], str) for each in data)
    endings = saved.end_tokens(tokenizer, is_chat)
    limits = Limits(tokenizer, sampling.max_completion_length, context, endings, [])
    quantization = _FOUR_BITS if load_in_4bit is True else load_in_4bit or None
    quantization = setup.get("quantization") if load_in_4bit is None else quantization
    loading: Record = {"dtype": dtype if use_vllm or dtype != "auto" else _fast_dtype(saved)}
    if quantization:
        half = {"bnb_4bit_compute_dtype": loading["dtype"].replace("auto", "bfloat16")}
        loading["quantization_config"] = BitsAndBytesConfig.from_dict(half | quantization)
    settings: Record = {"model": str(Path(model).resolve()) if is_local else model, "weights": weights_digest(model)}
    settings |= {name: given[name] for name in ("model_revision", "chat_template", "seed", "use_vllm")}
    settings |= {"prompt_template": template, "chat_template_kwargs": chat_options, "dtype": dtype}
    settings |= {"quantization": quantization, "base_model": base_model, **asdict(sampling), **_describe(task)}

    with sole_writer(folder, "eval"), by_itself():
        named = by_name(data, stored_benchmarks(folder))
        longest = max(_note_short_limits(name, each, limits, tokenizer, chat_options) for name, each in named.items())
        log = SampleLog(folder, settings, {name: each.record for name, each in named.items()})
        problems = [(name, *p) for name, b in named.items() for p in zip(b.problems.rows, b.examples, strict=True)]
        todo = [problem for problem in problems if problem[1] not in log.samples[problem[0]]]
        loaded, engine = None, None
        if todo and use_vllm:
            # The descriptions of tools, and an environment's first words, come on top of a prompt.
            longest += limits.tokens + 8192 * task.is_agent
            engine = VLLMEngine(saved, sampling, limits, loading, longest, vllm_gpu_memory_utilization)
        elif todo:
            loaded = saved.load(**loading)
            batch_size = batch_size or scoring_rows(loaded.device)
        scorer = build_scorer(replace(task, template=template), sampling, limits, loaded, engine, tokenizer, folder)
        scorer.state = state_of(model, setup)
        if any(log.samples.values()):
            require_same_rewards(scorer, folder, folder)
        else:
            (folder / GRADED.name).unlink(missing_ok=True)
        step = max((batch_size or 512) // sampling.num_samples, 1)
        with tqdm(total=len(problems), initial=len(problems) - len(todo), desc="Evaluating", unit="problem") as bar:
            for start in range(0, len(todo), step):
                log.add(_sample(scorer, todo[start : start + step], seed, settings["reward_details"] is None, folder))
                bar.update(len(todo[start : start + step]))

        finished = {name: dict(sorted(groups.items())) for name, groups in log.finished().items()}
        judged = judged_again(scorer, [group for groups in finished.values() for group in groups.values()])
        log.rewrite()
        summary = summarise(finished, judged, log.benchmarks, scorer.classifier.is_right_or_wrong(judged))
        RESULTS.write(folder, {"settings": settings, "update": saved_update(Path(model)), **summary})
        return RESULTS.read(folder)


def _sources(model: str, task: Task, benchmarks: Any, reading: Record) -> tuple[list[Source], Record]:
    """A run on another task than mathematics brings its own held-out data and the names of its columns."""
    own = dict(task.held_out)
    held_out = own.pop("benchmarks", None)
    if benchmarks is PAPER_BENCHMARKS and (own or (task.is_agent and not task.is_math)):
        if held_out is None:
            raise InputError(f"{model} was trained on a task without held-out data. Give that with --benchmarks.")
        benchmarks = held_out
    else:
        own = {name: value for name, value in own.items() if name.endswith("_column")}
    sources = list(benchmarks) if isinstance(benchmarks, list | tuple) else [benchmarks]
    if not sources or not all(isinstance(source, str | os.PathLike) for source in sources):
        raise InputError("Name at least one benchmark. Each is a file, a folder or a name, not a data set in memory.")
    return sources, own | {name: value for name, value in reading.items() if value is not None}


def _fast_dtype(saved: SavedModel) -> str:
    """The model's own, except on a GPU such as a T4, which only emulates bf16. Gemma overflows in fp16."""
    if not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False):
        return "auto"
    config = saved.config()
    return "auto" if config.dtype != torch.bfloat16 else "float32" if "gemma" in config.model_type else "float16"


def _describe(task: Task) -> Record:
    """What the scores depend on."""
    rewards, agent = task.of_role(*REWARDS), task.of_role("tools", "environment_factory")
    digests, (weights, correctness, threshold) = task.digests(), map(task.settings.get, JUDGING)
    tools = [[c.name for c in agent], digests["the tools' code"], task.settings.get("max_tool_calling_iterations")]
    factories = [code.path[code.path.index("(") :] for code in rewards if code.path and code.path.endswith(")")]
    details = [digests["the reward code"], factories, weights or [1.0] * len(rewards), correctness, threshold]
    is_only_math = [code.value for code in task.code] == [math_reward] and threshold is None
    described = {"rewards": task.reward_names, "reward_details": None if is_only_math else details}
    return described | {"tools": tools if agent else None, "reward code": digests["what the task's code uses"]}


def _note_short_limits(name: str, benchmark: Benchmark, limits: Limits, tokenizer: Any, chat_options: Record) -> int:
    """Count the problems whose responses the context shortens. Returns the tokens of the longest prompt."""
    prompts = [encode(example["prompt"], tokenizer, chat_options) for example in benchmark.examples]
    benchmark.record["shortened"] = count = sum(limits.room_after(ids) < limits.tokens for ids in prompts)
    if count:
        warnings.warn(
            f"{name}: for {count} of {len(prompts)} problems the model's context of {limits.context:,} tokens leaves "
            "less than max_completion_length, so their limit is lower.",
            ZVPWarning,
            stacklevel=3,
        )
    return max(map(len, prompts))


def _sample(scorer: SamplingHooks, problems: list[Any], seed: int, is_only_math: bool, folder: Path) -> list[Record]:
    # Seeded by its first problem, a batch gives the same samples after a resume.
    set_seed(zlib.crc32(f"{seed}/{problems[0][0]}/{problems[0][1]}".encode()))
    samples = []
    for _, alike in itertools.groupby(problems, lambda problem: problem[0]):  # benchmarks differ in their columns
        names, rows, examples = zip(*alike, strict=True)
        rollouts = scorer.roll_out(scorer.responses_to(list(examples)))
        if not (is_only_math or GRADED.exists(folder)):
            keep_graded(scorer, list(examples), rollouts, folder)
        groups = as_samples(scorer, rollouts, is_only_math)
        for row, example, group in zip(rows, examples, groups, strict=True):
            about = {"benchmark": names[0], "problem_id": row, "solution": example.get("solution")}
            samples += [about | sample for sample in group]
    return samples
