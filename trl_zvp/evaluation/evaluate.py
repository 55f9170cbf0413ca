"""`trl-zvp eval`: Acc@K and Pass@K, or the mean reward, of a model, an adapter or a checkpoint."""

import logging
import math
import os
import warnings
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import TrainerState

from trl_zvp.data.context import context_size, encode, require_fit
from trl_zvp.data.sources import hub_source
from trl_zvp.data.templates import Template, settle_template, template_fields
from trl_zvp.errors import InputError, ZVPWarning, require_choice, require_count, require_number
from trl_zvp.evaluation.benchmarks import Benchmark, Source, by_name, read_held_out
from trl_zvp.evaluation.results import summarise
from trl_zvp.evaluation.rewards import Rewards, trained_rewards
from trl_zvp.evaluation.samplers import Sampling, TransformersSampler, VLLMSampler, stop_ids
from trl_zvp.grading.extract import opens_think
from trl_zvp.grading.reward import grade_answers
from trl_zvp.store.files import RESULTS, SETUP, TEMPLATE
from trl_zvp.store.loading import load_config, load_tokenizer
from trl_zvp.store.sample_log import SampleLog, stored_benchmarks
from trl_zvp.store.saved_models import fingerprint, model_record, require_model, saved_update
from trl_zvp.store.task import local_task
from trl_zvp.store.writing import sole_writer

logger = logging.getLogger(__name__)

PAPER_BENCHMARKS = ("minerva", "amc23", "math500", "aime24", "aime25", "olympiadbench")
_FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def evaluate_model(
    model_name_or_path: Source,
    benchmarks: Source | Sequence[Source] = PAPER_BENCHMARKS,
    *,
    output_dir: Source | None = None,
    num_samples: int = 8,
    temperature: float = 1.0,
    top_p: float = 0.7,
    max_completion_length: int = 4096,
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
) -> dict[str, Any]:
    """Sample, score, and write `samples.jsonl` and `results.json`. Returns the latter's content.

    The prompt and the rewards are by default those that the model trained with. Called again with the same
    `output_dir` and settings, it goes on where it stopped. docs/evaluation.md explains each argument.
    """
    model = os.fspath(model_name_or_path)
    batch_size = (512 if use_vllm else 32) if batch_size is None else batch_size
    # vLLM's worker can't start once this process has asked for CUDA.
    dtype = dtype or ("auto" if use_vllm or torch.accelerator.is_available() else "float32")
    require_choice("dtype", dtype, ("auto", "bfloat16", "float16", "float32"))
    require_count("num_samples", num_samples)
    require_count("max_completion_length", max_completion_length)
    require_count("batch_size", batch_size)
    require_number("temperature", temperature, low=0)
    require_number("top_p", top_p, 1e-6, 1)
    require_model(model, model_revision)

    reading: dict[str, Any] = {
        "split": split,
        "problem_column": problem_column,
        "answer_column": answer_column,
        "config_name": config_name,
    }
    sources, reading = _sources(model, benchmarks, reading | {"max_problems": max_problems})
    tokenizer, trained = load_tokenizer(model, model_revision, trust_remote_code), model_record(model, TEMPLATE)
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    reading["template"] = prompt_template or _trained_template(model, trained, sources[0], reading)
    if reward_funcs or reward_model_name_or_path:
        rewards = Rewards.load(reward_funcs, reward_model_name_or_path, reward_weights)
    elif all(hub_source(os.fspath(source)) for source in sources):
        logger.info("Scoring with math_reward, as these benchmarks are mathematics.")
        rewards = Rewards.load("math_reward")
    else:
        rewards = trained_rewards(model, lambda: _columns(sources[0], reading))
    rewards.correctness = zvp_correctness_reward or rewards.correctness
    rewards.threshold = rewards.threshold if zvp_reward_threshold is None else zvp_reward_threshold
    template = settle_template(reading["template"], tokenizer, rewards.is_math, system_prompt, keep_chat_template)
    data = [
        Benchmark.of(
            source, read_held_out(source, math_answers=rewards.is_math, **reading), template, not rewards.is_only_math
        )
        for source in sources
    ]

    chat_options = trained.get("chat_template_kwargs", {}) if chat_template_kwargs is None else chat_template_kwargs
    context = context_size(load_config(model, model_revision, trust_remote_code))
    for each in data:
        prompts = zip(each.problems.rows, (example["prompt"] for example in each.examples), strict=True)
        require_fit(each.source, prompts, tokenizer, chat_options, context)
    quantization = _FOUR_BITS if load_in_4bit is True else load_in_4bit or None
    if load_in_4bit is None:
        quantization = model_record(model, SETUP).get("quantization")
    is_local = Path(model).is_dir()
    settings = {
        "model": str(Path(model).resolve()) if is_local else model,
        "weights": fingerprint(model),
        "model_revision": model_revision,
        "num_samples": num_samples,
        "temperature": temperature,
        "top_p": top_p,
        "max_completion_length": max_completion_length,
        "prompt_template": template,
        "chat_template": chat_template,
        "chat_template_kwargs": chat_options,
        "seed": seed,
        "dtype": dtype,
        "use_vllm": use_vllm,
        "quantization": quantization,
        **rewards.describe(),
    }
    folder = Path(output_dir or (Path(model, "eval") if is_local else Path("runs", Path(model).name, "eval")))
    with sole_writer(folder, "eval"):
        named = by_name(data, stored_benchmarks(folder))
        todo = []
        for name, each in named.items():
            tokens = [encode(example["prompt"], tokenizer, chat_options) for example in each.examples]
            each.record["shortened"] = sum(len(ids) + max_completion_length > (context or math.inf) for ids in tokens)
            if each.record["shortened"]:
                warnings.warn(
                    f"{name}: for {each.record['shortened']} of {len(tokens)} problems the model's context of "
                    f"{context:,} tokens leaves less than max_completion_length, so their limit is lower.",
                    ZVPWarning,
                    stacklevel=2,
                )
            todo += [(name, *problem) for problem in zip(each.problems.rows, tokens, each.examples, strict=True)]
        log = SampleLog(folder, settings, {name: each.record for name, each in named.items()})
        total, todo = len(todo), [problem for problem in todo if problem[1] not in log.samples[problem[0]]]
        if todo:
            stops = stop_ids(tokenizer, isinstance(template, list))
            sampling = Sampling(temperature, top_p, max_completion_length, stops, context)
            loading = {"dtype": dtype, "revision": model_revision, "trust_remote_code": trust_remote_code}
            if use_vllm:
                longest = max(len(problem[2]) for problem in todo)
                sampler: Any = VLLMSampler(model, sampling, loading, quantization, longest, vllm_gpu_memory_utilization)
            else:
                sampler = TransformersSampler(model, sampling, loading, quantization, tokenizer, batch_size)
            step = max(batch_size // num_samples, 1)
            with tqdm(total=total, initial=total - len(todo), desc="Evaluating", unit="problem") as progress:
                for start in range(0, len(todo), step):
                    log.add(_sample(sampler, tokenizer, rewards, todo[start : start + step], num_samples, seed))
                    progress.update(len(todo[start : start + step]))
        summary = summarise(log.finished(), log.benchmarks, num_samples, rewards.threshold is not None)
        RESULTS.write(folder, {"settings": settings, "update": saved_update(Path(model)), **summary})
        return RESULTS.read(folder)


def _sources(model: str, benchmarks: Any, reading: dict[str, Any]) -> tuple[list[Source], dict[str, Any]]:
    """A run on another task than mathematics brings its own held-out data and the names of its columns."""
    own = dict((local_task(model) or {}).get("data") or {})
    held_out = own.pop("benchmarks", None)
    if own and benchmarks is PAPER_BENCHMARKS:
        if held_out is None:
            raise InputError(f"{model} was trained on a task without held-out data. Give that with --benchmarks.")
        benchmarks = held_out
    else:
        own = {name: value for name, value in own.items() if name.endswith("_column")}
    sources = [benchmarks] if isinstance(benchmarks, str | os.PathLike) else list(benchmarks)
    return sources, own | {name: value for name, value in reading.items() if value is not None}


def _trained_template(model: str, trained: dict[str, Any], source: Source, reading: dict[str, Any]) -> Template:
    """A template that was worked out from a script's data may name columns that only that data has."""
    template = trained.get("template")
    if template and "problem" not in template_fields(template) and not (local_task(model) or {}).get("from_recipe"):
        try:
            read_held_out(source, math_answers=False, template=template, **reading)
        except InputError:
            template = None
    if not template and model_record(model, SETUP):
        logger.warning("%s has no prompt template for this data, so the default is used. See --prompt_template.", model)
    return template or "auto"


def _columns(source: Source, reading: dict[str, Any]) -> list[str]:
    problems = read_held_out(source, math_answers=False, **reading)
    return problems.extras.column_names + ["solution"] * (problems.solutions is not None)


def _sample(
    sampler: Any, tokenizer: Any, rewards: Rewards, problems: list[Any], num_samples: int, seed: int
) -> list[dict[str, Any]]:
    names, rows, prompts, examples = zip(*(problem for problem in problems for _ in range(num_samples)), strict=True)
    # Seeded by its first problem, a batch gives the same samples after a resume.
    responses = sampler.sample(list(prompts), zlib.crc32(f"{seed}/{names[0]}/{rows[0]}".encode()))
    tokens = [ids for ids, _ in responses]
    texts = [tokenizer.decode(ids, skip_special_tokens=True) for ids in tokens]
    opened = [
        opens_think(tokenizer.decode(prompt)) and "</think>" not in tokenizer.decode(ids)
        for prompt, ids in zip(prompts, tokens, strict=False)
    ]
    columns = {name: [example.get(name) for example in examples] for name in {name for e in examples for name in e}}
    if rewards.is_only_math:
        grades = grade_answers(texts, columns["solution"], opened)
        scores = [{"extracted_answer": g.answer, "correct": None if g.score is None else g.score == 1} for g in grades]
    else:
        asked = columns.pop("prompt")
        said = [
            t if isinstance(p, str) else [{"role": "assistant", "content": t}]
            for p, t in zip(asked, texts, strict=True)
        ]
        extras = {"trainer_state": TrainerState(), "log_extra": lambda *_: None, "log_metric": lambda *_: None}
        extras |= {"prompt_opens_think": opened} if any(opened) else {}
        scores = rewards(prompts=asked, completions=said, completion_ids=tokens, **columns | extras)
    return [
        {"benchmark": names[i], "problem_id": rows[i], "sample": i % num_samples, "completion": texts[i]}
        | {"solution": examples[i].get("solution"), **score, "length": len(tokens[i]), "truncated": responses[i][1]}
        for i, score in enumerate(scores)
    ]
