"""`trl-zvp eval`: Acc@K and Pass@K, or the mean reward, of a model, an adapter or a checkpoint."""

import functools
import gc
import itertools
import os
import zlib
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm
from transformers import BitsAndBytesConfig, PreTrainedTokenizerBase, set_seed

from trl_zvp.data.context import context_size, encode, require_fit
from trl_zvp.errors import InputError, warn
from trl_zvp.evaluation.benchmarks import Benchmark, by_name, read_benchmarks
from trl_zvp.evaluation.config import EvalConfig
from trl_zvp.evaluation.results import summarise
from trl_zvp.evaluation.scorer import as_samples, build_scorer, judged_again
from trl_zvp.evaluation.trained_task import sampling_for, sources_for, task_for
from trl_zvp.generation.cache import scoring_rows
from trl_zvp.generation.limits import room_after
from trl_zvp.generation.vllm import VLLMEngine
from trl_zvp.heads.micro_batches import chunks
from trl_zvp.precision import fast_dtype
from trl_zvp.store.files import EVAL_SETTINGS, RESULTS, Record
from trl_zvp.store.folders import owning
from trl_zvp.store.loading import SavedModel
from trl_zvp.store.record import RunRecord
from trl_zvp.store.sample_log import SampleLog, stored_benchmarks
from trl_zvp.store.sampling import Sampling
from trl_zvp.store.saved_models import saved_update, weights_digest
from trl_zvp.store.upgrades import RECIPE_VERSION
from trl_zvp.task import Task
from trl_zvp.trainers.hooks.sampling import Example, SamplingHooks, second_trainer

_FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


class _Problem(NamedTuple):
    benchmark: str
    row: int
    example: Example


@functools.wraps(EvalConfig, assigned=(), updated=())  # for its signature
def evaluate_model(*args: Any, **options: Any) -> Record:
    """Sample, score, and write `samples.jsonl` and `results.json`. Returns the latter's content.

    The prompt, the rewards and the tools are by default those that the model trained with. Called again with the same
    `output_dir` and settings, it goes on where it stopped. The arguments are those of `EvalConfig`.
    """
    results = _evaluate(EvalConfig(*args, **options))
    gc.collect()  # the model lies in reference cycles
    return results


def _evaluate(config: EvalConfig) -> Record:
    base_model = os.fspath(config.base_model) if config.base_model else None
    saved = SavedModel(config.model, config.model_revision, config.trust_remote_code, base_model)
    sampling, trained, folder = sampling_for(config, saved), Task.from_setup(saved.setup), config.folder
    sources, reading = sources_for(config, trained)
    task, benchmarks, processor = read_benchmarks(config, sources, reading, task_for(config, trained, sources), saved)
    has_images, context = any(each.has_images for each in benchmarks), context_size(saved.config())
    if has_images and config.use_vllm:
        raise InputError("The data has images, which `eval` doesn't pass to vLLM. Drop --use_vllm.")
    tokenizer = getattr(processor, "tokenizer", processor)
    longest = max(_check_lengths(each, task, sampling, tokenizer, context) for each in benchmarks)
    end_tokens = saved.end_tokens(tokenizer, any(not isinstance(b.examples[0]["prompt"], str) for b in benchmarks))
    record = _record(config, saved, task, sampling, reading.get("recipe_version") or RECIPE_VERSION)

    with owning(folder, ["samples.jsonl", RESULTS.name], mark=EVAL_SETTINGS.name), ExitStack() as stack:
        stack.enter_context(second_trainer(by_itself=True))
        named = by_name(benchmarks, stored_benchmarks(folder))
        log = SampleLog(folder, record, {name: each.record for name, each in named.items()})
        problems = [_Problem(name, *pair) for name, b in named.items() for pair in zip(b.rows, b.examples, strict=True)]
        todo = [problem for problem in problems if problem.row not in log.samples[problem.benchmark]]
        model, engine, batch_size = None, None, 512
        loading = _loading(config, saved, record)
        if todo and config.use_vllm:
            # The descriptions of tools, and an environment's first words, come on top of a prompt.
            length = longest + sampling.max_completion_length + (8192 if task.is_agent else 0)
            loading["gpu_memory_utilization"] = config.vllm_gpu_memory_utilization
            loading["max_model_len"] = min(length, context or length)
            engine = stack.enter_context(closing(VLLMEngine(saved, sampling, loading)))
        elif todo:
            model = saved.load(**loading)
            batch_size = 16 if has_images else scoring_rows(model.device)  # rows with images can't be held back
        scorer = build_scorer(saved, model, processor, task, sampling, end_tokens, folder)
        scorer.engine = engine
        with tqdm(total=len(problems), initial=len(problems) - len(todo), desc="Evaluating", unit="problem") as bar:
            for batch in chunks(todo, max((config.batch_size or batch_size) // sampling.num_samples, 1)):
                log.add(_sample(scorer, batch, config.seed))
                bar.update(len(batch))
        RESULTS.write(folder, record.as_json() | {"update": saved_update(Path(config.model))} | _scores(scorer, log))
        return RESULTS.read(folder)


def _scores(scorer: SamplingHooks, log: SampleLog) -> Record:
    """Of every benchmark in the folder that is finished. The samples' verdicts are brought up to date."""
    finished = {name: dict(sorted(groups.items())) for name, groups in log.finished().items()}
    judged = judged_again(scorer, [group for groups in finished.values() for group in groups.values()])
    log.rewrite()
    return summarise(finished, judged, log.benchmarks, scorer.classifier.is_right_or_wrong(judged))


def _record(config: EvalConfig, saved: SavedModel, task: Task, sampling: Sampling, recipe_version: int) -> RunRecord:
    """All that decides the samples."""
    quantization = config.load_in_4bit
    if quantization is None:
        quantization = saved.setup.get("quantization")
    elif quantization is True:
        quantization = _FOUR_BITS
    # vLLM's worker can't start once this process has asked for CUDA.
    has_gpu = config.use_vllm or torch.accelerator.is_available()
    settings = {
        "model": str(Path(saved.name).resolve()) if Path(saved.name).is_dir() else saved.name,
        "weights": weights_digest(saved.name),
        "base_model": saved.base_model,
        "dtype": config.dtype or ("auto" if has_gpu else "float32"),
        "quantization": quantization or None,
        "recipe_version": recipe_version,
        "prompt_template": task.template,
        "chat_template_kwargs": task.settings.get("chat_template_kwargs") or {},
        **{name: getattr(config, name) for name in ("model_revision", "chat_template", "seed", "use_vllm")},
    }
    return RunRecord(settings | asdict(sampling)) | task.scoring_record()


def _loading(config: EvalConfig, saved: SavedModel, record: RunRecord) -> Record:
    """The options with which the model is loaded."""
    dtype, quantization = record.settings["dtype"], record.settings["quantization"]
    if dtype == "auto" and not config.use_vllm:
        dtype = fast_dtype(saved.config())
    if not quantization:
        return {"dtype": dtype}
    half = {"bnb_4bit_compute_dtype": dtype.replace("auto", "bfloat16")}
    return {"dtype": dtype, "quantization_config": BitsAndBytesConfig.from_dict(half | quantization)}


def _check_lengths(
    benchmark: Benchmark, task: Task, sampling: Sampling, tokenizer: PreTrainedTokenizerBase, context: int | None
) -> int:
    """Refuse a prompt beyond the context, and count those whose responses it shortens. Returns the longest's tokens."""
    options, limit = task.settings.get("chat_template_kwargs"), sampling.max_completion_length
    texts = [example["prompt"] for example in benchmark.examples]
    require_fit(benchmark.source, zip(benchmark.rows, texts, strict=True), tokenizer, options, context)
    prompts = [encode(text, tokenizer, options) for text in texts]
    benchmark.record["shortened"] = count = sum(room_after(ids, limit, context) < limit for ids in prompts)
    if count:
        warn(
            f"{benchmark.source}: for {count} of {len(prompts)} problems the model's context of {context:,} tokens "
            "leaves less than max_completion_length, so their limit is lower."
        )
    return max(map(len, prompts))


def _sample(scorer: SamplingHooks, problems: list[_Problem], seed: int) -> list[Record]:
    # Seeded by its first problem, a batch gives the same samples after a resume.
    set_seed(zlib.crc32(f"{seed}/{problems[0].benchmark}/{problems[0].row}".encode()))
    samples = []
    for name, group in itertools.groupby(problems, lambda problem: problem.benchmark):  # they differ in their columns
        alike = list(group)
        rollouts = scorer.roll_out(scorer.responses_to([problem.example for problem in alike]))
        for problem, responses in zip(alike, as_samples(scorer, rollouts), strict=True):
            about = {"benchmark": name, "problem_id": problem.row, "prompt": problem.example["prompt"]}
            about["solution"] = problem.example.get("solution")
            samples += [about | response for response in responses]
    return samples
