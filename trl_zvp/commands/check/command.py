"""Take the measurements one after another, and say what they show."""

import os
import re
import tempfile
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TypeVar

from tqdm.auto import tqdm

from trl_zvp.commands.check import measurements
from trl_zvp.commands.check.batches import TIMED_RESPONSES, Batches
from trl_zvp.commands.check.measurements import Memory, Timing
from trl_zvp.commands.pool import Failure, Pool
from trl_zvp.errors import CheckError, InputError
from trl_zvp.recipe import RunConfig, parse_recipe
from trl_zvp.redaction import next_command

T = TypeVar("T")

# Of the relative error, by whether anything is in half precision. In that, rounding alone moves a gradient far.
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
    "saving": "Use use_peft, or save_only_model.",
    "update": "Lower per_device_train_batch_size and raise gradient_accumulation_steps to match, turn "
    "activation_checkpointing on, or lower max_completion_length.",
}


class _DoesNotFit(CheckError):
    """A measurement ran out of memory."""


def check(flags: Sequence[str]) -> None:
    """Print each finding as it is made. Raises `CheckError` if the recipe doesn't fit, or the gradients differ."""
    args = parse_recipe(flags, "trl-zvp check", training=False).args  # this process must not take a GPU's memory
    _require_checkable(args)
    with tempfile.TemporaryDirectory() as scratch, closing(Pool([None])) as pool:
        runner = _Runner(pool, flags, Path(scratch), args.use_vllm)
        worst = runner.memory()
        batches, device = worst.batches, "CPU" if worst.batches.device == "cpu" else "GPU"
        precision = " in float32" if worst.has_float32_weights else ""
        _say(
            f"Memory: fits. The peak is {_peak(worst)} on the {device}, with {batches.responses} responses of "
            f"{args.max_completion_length:,} tokens each, and prompts of up to {worst.longest_prompt:,} tokens. The "
            f"trained weights{precision}, their gradients and the optimiser take {worst.trained / 2**30:.2f} GiB of it."
        )
        _reload_checkpoint(runner, worst)
        _compare_gradients(runner, batches.part(2 * batches.group))
        ours = _compare_times(runner, batches, batches.part(TIMED_RESPONSES[worst.batches.device]))
        to_try = list(_settings_to_try(args, batches, worst.checkpoints_activations))
        faster = _find_faster(runner, to_try, batches, ours)
    print(next_command("train", *flags, *faster.split()))


def _require_checkable(args: RunConfig) -> None:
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


class _Runner:
    """Measures in a worker, so that this process holds no model and outlives a kill for lack of memory."""

    def __init__(self, pool: Pool, flags: Sequence[str], scratch: Path, uses_vllm: bool) -> None:
        self._pool, self._flags, self._scratch, self._uses_vllm = pool, flags, scratch, uses_vllm

    def memory(self, more: Sequence[str] = ()) -> Memory:
        self._pool.close()
        return self.run("Measuring the memory", measurements.memory, more)

    def run(self, title: str, measurement: Callable[..., T], more: Sequence[str] = (), **options: object) -> T:
        """A line shows the `title`, the time and the phase meanwhile. `more` are flags on top of the recipe's."""
        log, phase = self._scratch / "log.txt", self._scratch / "phase"
        log.write_text("")
        phase.write_text("loading")
        job = partial(measurement, [*self._flags, *more], self._scratch, **options)
        with tqdm(desc=title, bar_format="{desc} [{elapsed}{postfix}]", leave=False) as status:
            self._pool.on_wait = lambda: status.set_postfix_str(phase.read_text())
            outcome = self._pool.run_one(job, self._scratch)
        if not isinstance(outcome, Failure):
            return outcome
        if _NO_MEMORY.search(outcome.message):
            where = phase.read_text() or "update"
            remedy = _REMEDIES[where]
            if self._uses_vllm:
                remedy += " vllm_gpu_memory_utilization sets the share that vLLM takes."
            raise _DoesNotFit(f"The recipe doesn't fit. Memory ran out during {where} ({outcome.message}). {remedy}")
        last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-20:])
        raise CheckError(f"The trial step failed: {outcome.message}\nIts output ended with:\n{last_lines}")


def _reload_checkpoint(runner: _Runner, saved: Memory) -> None:
    if not runner.run("Resuming from a checkpoint", measurements.resumed_weights).equal(saved.saved_weights):
        raise CheckError("A run that resumes from a checkpoint has other weights than those that were saved.")
    size = saved.checkpoint_size / 2**20
    _say(f"Checkpoint: saves, and training resumes with the same weights. It takes {size:,.0f} MiB.")


def _compare_gradients(runner: _Runner, responses: int) -> None:
    ours = runner.run("Computing our gradient", measurements.gradient, responses=responses)
    try:
        stock = runner.run("Computing GRPOTrainer's", measurements.gradient, responses=responses, ours=ours.batch)
    except _DoesNotFit:
        raise CheckError(
            "The gradients can't be compared, as GRPOTrainer ran out of memory. Check again with a lower "
            "per_device_train_batch_size."
        ) from None
    error = float((ours.entries - stock.entries).double().norm() / stock.entries.double().norm())
    tolerance = _TOLERANCES[ours.is_half]
    precision = "half precision" if ours.is_half else "float32"
    found = f"The relative error is {error:.2g}, and {precision} allows {tolerance}."
    if not error <= tolerance:  # NaN too, as when there is no gradient to compare
        raise CheckError(
            f"The gradient doesn't match GRPOTrainer's. {found} Check again with --entropy_backend trl --pack_tokens "
            "false, which turn the tuned path off."
        )
    _say(f"Gradient: matches GRPOTrainer's, with {ours.path}. {found}")


def _compare_times(runner: _Runner, batches: Batches, part: int) -> Timing:
    ours = runner.run("Timing our step", measurements.timing, responses=part)
    step = batches.step(ours.seconds, part)
    try:
        stock = runner.run("Timing GRPOTrainer's", measurements.timing, responses=part, stock=True)
        stock_row = _row("GRPOTrainer", batches.step(stock.seconds, part))
    except _DoesNotFit:
        stock_row = "  GRPOTrainer   ran out of memory"
    print(f"{'Seconds a step':<16}{'sampling':>10}{'grading':>10}{'update':>10}{'total':>10}")
    print(_row("trl-zvp", step), stock_row, sep="\n")
    length = sum(map(len, ours.batch.responses)) / part
    scaled = f", of the {batches.responses} in a rollout batch, and scaled up" if part < batches.responses else ""
    _say(f"This was timed on {part} responses{scaled}. Ours had {length:,.0f} tokens on average.")
    _say(f"Time: {batches.duration(sum(step))}")
    return ours


def _settings_to_try(args: RunConfig, batches: Batches, checkpointing: bool) -> Iterator[str]:
    """Only such as leave the update as it is."""
    if checkpointing:
        yield "--activation_checkpointing false"
    has_entropy_term = args.top_entropy_quantile < 1 or args.entropy_coef or args.use_adaptive_entropy
    if batches.can_double and args.loss_type != "bnpo" and not has_entropy_term:  # those are means over a micro-batch
        line = f"--per_device_train_batch_size {2 * batches.micro_batch}"
        line += f" --gradient_accumulation_steps {batches.accumulation // 2}"
        yield line + (f" --steps_per_generation {args.steps_per_generation // 2}" if args.steps_per_generation else "")


def _find_faster(runner: _Runner, lines: list[str], batches: Batches, ours: Timing) -> str:
    """The flags to add. Each setting is tried on top of those that have helped, on our timed step's batch."""
    part, best, advice = len(ours.batch.responses), "", ""
    fastest = before = batches.step(ours.seconds, part)[-1]
    for line in lines:
        more = f"{best} {line}".split()
        try:
            timed = runner.run(f"Trying {line}", measurements.timing, more, responses=part, on=ours.batch)
            update = batches.step(timed.seconds, part)[-1]
            worst = runner.memory(more) if update <= _MOST_TIME * fastest else None
        except _DoesNotFit:
            continue
        if worst and worst.peak <= _MOST_MEMORY * worst.capacity:
            best, fastest = " ".join(more), update
            advice = f"the update takes {update:.1f} seconds in place of {before:.1f}, and the peak is {_peak(worst)}"
    if best:
        _say(f"Faster: {advice}, with {best}.")
    elif lines:
        _say(f"Faster: found no faster setting that fits. It tried {', and '.join(lines)}.")
    return best


def _peak(worst: Memory) -> str:
    return f"{worst.peak / 2**30:.1f} of {worst.capacity / 2**30:.1f} GiB"


def _row(name: str, step: list[float]) -> str:
    return f"  {name:<14}" + "".join(f"{seconds:>10.1f}" for seconds in [*step, sum(step)])


def _say(text: str) -> None:
    print(textwrap.fill(text, 100, break_on_hyphens=False), end="\n\n", flush=True)
