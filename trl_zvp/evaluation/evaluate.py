"""`trl-zvp eval`: Acc@K and Pass@K of a model, an adapter or a checkpoint."""

import hashlib
import json
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from trl_zvp.data.problems import Problems, read_problems
from trl_zvp.data.templates import Template, choose_template, make_prompt, resolve_template
from trl_zvp.errors import InputError, require_choice, require_count, require_number
from trl_zvp.evaluation.results import summarise
from trl_zvp.evaluation.samplers import Sampling, TransformersSampler, VLLMSampler, stop_ids
from trl_zvp.grading.reward import grade_answers
from trl_zvp.store.files import RESULTS
from trl_zvp.store.loading import load_tokenizer
from trl_zvp.store.sample_log import SampleLog
from trl_zvp.store.saved_models import fingerprint, require_model, trained_template

PAPER_BENCHMARKS = ("minerva", "amc23", "math500", "aime24", "aime25", "olympiadbench")
Source = str | os.PathLike[str]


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
) -> dict[str, Any]:
    """Sample, grade with `math_reward`, and write `samples.jsonl` and `results.json`. Returns the latter's content.

    Called again with the same `output_dir` and settings, it goes on where it stopped. docs/evaluation.md explains
    each argument.
    """
    model = os.fspath(model_name_or_path)
    batch_size = (512 if use_vllm else 32) if batch_size is None else batch_size
    dtype = dtype or ("auto" if torch.accelerator.is_available() else "float32")
    require_choice("dtype", dtype, ("auto", "bfloat16", "float16", "float32"))
    require_count("num_samples", num_samples)
    require_count("max_completion_length", max_completion_length)
    require_count("batch_size", batch_size)
    require_number("temperature", temperature, low=0)
    require_number("top_p", top_p, 1e-6, 1)
    data = _read_benchmarks(
        benchmarks, split=split, problem_column=problem_column, answer_column=answer_column, max_problems=max_problems
    )

    require_model(model)
    tokenizer, trained = load_tokenizer(model), trained_template(model)
    template = resolve_template(choose_template(prompt_template or trained.get("template", "auto"), tokenizer))
    chat_options = trained.get("chat_template_kwargs", {})
    is_local = Path(model).is_dir()
    settings = {
        "model": str(Path(model).resolve()) if is_local else model,
        "weights": fingerprint(model),
        "num_samples": num_samples,
        "temperature": temperature,
        "top_p": top_p,
        "max_completion_length": max_completion_length,
        "prompt_template": template,
        "chat_template_kwargs": chat_options,
        "seed": seed,
        "dtype": dtype,
        "use_vllm": use_vllm,
    }
    folder = Path(output_dir or (Path(model, "eval") if is_local else Path("runs", Path(model).name, "eval")))
    log = SampleLog(folder, settings, {name: _identify(problems) for name, problems in data.items()})

    def encode(problem: Any) -> list[int]:
        prompt = make_prompt(problem, template)
        if isinstance(prompt, str):
            return tokenizer.encode(prompt)
        return tokenizer.apply_chat_template(prompt, add_generation_prompt=True, **chat_options)["input_ids"]

    todo = [
        (name, row, encode(problem), gold)
        for name, p in data.items()
        for row, problem, gold in zip(p.rows, p.problems, p.solutions or (), strict=True)
        if row not in log.samples[name]
    ]
    if todo:
        sampling = Sampling(temperature, top_p, max_completion_length, stop_ids(tokenizer, isinstance(template, list)))
        if use_vllm:
            longest = max(len(prompt) for _, _, prompt, _ in todo)
            sampler: Any = VLLMSampler(model, sampling, dtype, longest, vllm_gpu_memory_utilization)
        else:
            sampler = TransformersSampler(model, sampling, dtype, tokenizer, batch_size)
        total, step = sum(len(p.rows) for p in data.values()), max(batch_size // num_samples, 1)
        with tqdm(total=total, initial=total - len(todo), desc="Evaluating", unit="problem") as progress:
            for start in range(0, len(todo), step):
                log.add(_sample(sampler, tokenizer, todo[start : start + step], num_samples, seed))
                progress.update(len(todo[start : start + step]))

    results = {"settings": settings, **summarise(log.finished(), num_samples)}
    for name, details in results["details"].items():
        details["digest"] = log.benchmarks[name]["digest"]
    RESULTS.write(folder, results)
    return RESULTS.read(folder)


def _read_benchmarks(sources: Source | Sequence[Source], **options: Any) -> dict[str, Problems]:
    data: dict[str, Problems] = {}
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        path = Path(source)
        name = path.stem if path.is_file() else path.name if path.is_dir() else os.fspath(source)
        if name in data:
            raise InputError(f"Two benchmarks are called {name!r}. Rename one of the files.")
        data[name] = read_problems(source, **options)
    if not data:
        raise InputError("Name at least one benchmark.")
    return data


def _identify(problems: Problems) -> dict[str, Any]:
    content = json.dumps([problems.rows, problems.problems, problems.solutions])
    return {"digest": hashlib.sha256(content.encode()).hexdigest(), "size": len(problems.rows)}


def _sample(
    sampler: Any, tokenizer: Any, problems: list[tuple[str, int, list[int], str]], num_samples: int, seed: int
) -> list[dict[str, Any]]:
    names, rows, prompts, golds = zip(*(problem for problem in problems for _ in range(num_samples)), strict=True)
    # Seeded by its first problem, a batch gives the same samples after a resume.
    responses = sampler.sample(list(prompts), zlib.crc32(f"{seed}/{names[0]}/{rows[0]}".encode()))
    texts = [tokenizer.decode(tokens, skip_special_tokens=True) for tokens, _ in responses]
    return [
        {
            "benchmark": names[i],
            "problem_id": rows[i],
            "sample": i % num_samples,
            "completion": texts[i],
            "extracted_answer": grade.answer,
            "solution": golds[i],
            "correct": None if grade.score is None else grade.score == 1,
            "length": len(responses[i][0]),
            "truncated": responses[i][1],
        }
        for i, grade in enumerate(grade_answers(texts, golds))
    ]
