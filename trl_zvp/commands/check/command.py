"""Run the trials one after another, and say what they show."""

import os
import re
import tempfile
import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from trl_zvp.commands.check import trials
from trl_zvp.commands.check.plan import TIMED_RESPONSES, Plan
from trl_zvp.commands.compare.process import Child
from trl_zvp.errors import CheckError, InputError
from trl_zvp.recipe import parse_recipe

# Of the relative error, by whether anything is in half precision. docs/check.md has the errors of right code.
_TOLERANCES = {False: 0.01, True: 0.25}
# A faster setting must save more than timings vary, and leave room for fragmented memory.
_MOST_TIME, _MOST_MEMORY = 0.9, 0.9
# Status -9 is SIGKILL, with which the operating system ends a process when memory runs out.
_NO_MEMORY = re.compile(r"MemoryError|out of memory|allocate memory|(free|available)[\w ]* memory|status -9$", re.I)
_REMEDIES = {
    "loading": "Use a smaller model, dtype: bfloat16, or load_in_4bit with use_peft.",
    "sampling": "Lower max_completion_length, or the responses sampled at once: steps_per_generation or "
    "generation_batch_size, which follow gradient_accumulation_steps unless they are set.",
    "grading": "Use a smaller reward model, or lower max_completion_length.",
    "update": "Lower per_device_train_batch_size and raise gradient_accumulation_steps to match, turn "
    "activation_checkpointing on, or lower max_completion_length.",
}


class _DoesNotFit(CheckError):
    """A trial ran out of memory."""


def check(flags: Sequence[str]) -> None:
    """Print each finding as it is made. Raises `CheckError` if the recipe doesn't fit, or the gradients differ."""
    args = parse_recipe(flags, "trl-zvp check", training=False).args  # this process must not take a GPU's memory
    _require_checkable(args)
    with tempfile.TemporaryDirectory() as scratch:
        run = partial(_run, flags, Path(scratch), args.use_vllm)
        worst = run(trials.memory)
        plan = Plan(*worst["plan"])
        _say(
            f"Memory: fits. The peak is {_memory(worst)} on the {'CPU' if worst['device'] == 'cpu' else 'GPU'}, with "
            f"{plan.responses} responses of {args.max_completion_length:,} tokens each, and prompts of up to "
            f"{worst['prompt']:,} tokens."
        )
        _compare_gradients(run, plan.part(2 * plan.group))
        part = plan.part(TIMED_RESPONSES[worst["device"]])
        ours = run(trials.timing, responses=part)
        step = plan.step(ours["seconds"], part)
        print(f"{'Seconds a step':<16}{'sampling':>10}{'grading':>10}{'update':>10}{'total':>10}")
        print(_row("trl-zvp", step), flush=True)
        try:
            print(_row("GRPOTrainer", plan.step(run(trials.timing, responses=part, stock=True)["seconds"], part)))
        except _DoesNotFit:
            print("  GRPOTrainer   ran out of memory")
        length = sum(map(len, ours["batch"][1])) / part
        scaled = f", of the {plan.responses} in a rollout batch, and scaled up" * (part < plan.responses)
        _say(f"This was timed on {part} responses{scaled}. Ours had {length:,.0f} tokens on average.")
        _say(f"Time: {plan.duration(sum(step))}")
        _find_faster(run, list(_settings_to_try(args, plan, worst["checkpointing"])), plan, ours)


def _require_checkable(args: Any) -> None:
    sharded = (
        args.fsdp or args.deepspeed or any(os.getenv(f"ACCELERATE_USE_{x}") == "true" for x in ("FSDP", "DEEPSPEED"))
    )
    if sharded or int(os.getenv("WORLD_SIZE", "1")) > 1:
        raise InputError(
            "check measures one process, and can't check FSDP or DeepSpeed. For a run on several GPUs without those, "
            "start it without a launcher, on one GPU and with that GPU's share of the batch."
        )
    if args.use_vllm and args.vllm_mode == "server":
        raise InputError("check would replace the weights on your vLLM server. Pass --vllm_mode colocate.")
    if args.max_completion_length is None:
        raise InputError("check needs max_completion_length, to know the longest response.")


def _run(
    flags: Sequence[str], scratch: Path, vllm: bool, trial: Callable[..., Any], more: Sequence[str] = (), **options: Any
) -> Any:
    """A process for each trial frees the model for certain, and lets this one outlive a kill."""
    log, phase = scratch / "log", scratch / "phase"
    log.write_text("")
    phase.write_text("loading")
    child = Child(partial(trial, [*flags, *more], scratch, **options), log, None)
    try:
        outcome = child.outcome()
    finally:
        child.stop()
    if "result" in outcome:
        return outcome["result"]
    if outcome["bad_input"]:
        raise InputError(outcome["error"])
    if _NO_MEMORY.search(outcome["error"]):
        where = phase.read_text() or "update"
        remedy = _REMEDIES[where] + " vllm_gpu_memory_utilization sets the share that vLLM takes." * vllm
        raise _DoesNotFit(f"The recipe doesn't fit. Memory ran out during {where} ({outcome['error']}). {remedy}")
    last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-20:])
    raise CheckError(f"The trial step failed: {outcome['error']}\nIts output ended with:\n{last_lines}")


def _compare_gradients(run: Callable[..., Any], responses: int) -> None:
    ours = run(trials.gradient, responses=responses)
    try:
        error, tolerance = run(trials.gradient, responses=responses, ours=ours)["error"], _TOLERANCES[ours["half"]]
    except _DoesNotFit:
        raise CheckError(
            "The gradients can't be compared, as GRPOTrainer ran out of memory. Check again with a lower "
            "per_device_train_batch_size."
        ) from None
    found = (
        f"The relative error is {error:.2g}, and {'half precision' if ours['half'] else 'float32'} allows {tolerance}."
    )
    if not error <= tolerance:  # NaN too, as when there is no gradient to compare
        raise CheckError(
            f"The gradient doesn't match GRPOTrainer's. {found} Check again with --entropy_backend trl --pack_tokens "
            "false, which turn the tuned path off."
        )
    head, rows = "tuned" if ours["head"] else "stock", "packed" if ours["packed"] else "padded"
    _say(f"Gradient: matches GRPOTrainer's, with the {head} head and {rows} rows. {found}")


def _settings_to_try(args: Any, plan: Plan, checkpointing: bool) -> Iterator[str]:
    """Only such as leave the update as it is."""
    if checkpointing:
        yield "--activation_checkpointing false"
    has_entropy_term = args.top_entropy_quantile < 1 or args.entropy_coef or args.use_adaptive_entropy
    if plan.can_double and args.loss_type != "bnpo" and not has_entropy_term:  # those are means over a micro-batch
        line = f"--per_device_train_batch_size {2 * plan.micro_batch}"
        line += f" --gradient_accumulation_steps {plan.accumulation // 2}"
        yield line + (f" --steps_per_generation {args.steps_per_generation // 2}" if args.steps_per_generation else "")


def _find_faster(run: Callable[..., Any], lines: list[str], plan: Plan, ours: Any) -> None:
    """Each setting is tried on top of those that have helped, on the responses and rewards of our timed step."""
    part, best, advice = len(ours["batch"][1]), "", ""
    fastest = before = plan.step(ours["seconds"], part)[-1]
    for line in lines:
        more = f"{best} {line}".split()
        try:
            update = plan.step(run(trials.timing, more, responses=part, on=ours["batch"])["seconds"], part)[-1]
            worst = run(trials.memory, more) if update <= _MOST_TIME * fastest else None
        except _DoesNotFit:
            continue
        if worst and worst["peak"] <= _MOST_MEMORY * worst["capacity"]:
            best, fastest = " ".join(more), update
            advice = f"the update takes {update:.1f} seconds in place of {before:.1f}, and the peak is {_memory(worst)}"
    if best:
        _say(f"Faster: {advice}, with these flags:")
        print(f"  {best}")
    else:
        _say(f"Faster: found no faster setting that fits. {'Tried:' if lines else 'There was none to try.'}")
        print("".join(f"  {line}\n" for line in lines), end="")


def _memory(worst: Any) -> str:
    return f"{worst['peak'] / 2**30:.1f} of {worst['capacity'] / 2**30:.1f} GiB"


def _row(name: str, step: list[float]) -> str:
    return f"  {name:<14}" + "".join(f"{seconds:>10.1f}" for seconds in [*step, sum(step)])


def _say(text: str) -> None:
    print(textwrap.fill(text, 100), end="\n" if text.endswith(":") else "\n\n", flush=True)
