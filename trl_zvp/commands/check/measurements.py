"""The measurements. Each builds its own trainer in a worker, and gives plain data."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from datasets import Dataset
from transformers import Cache, PreTrainedTokenizerBase, TrainerCallback, set_seed
from trl import GRPOTrainer

from trl_zvp import defaults
from trl_zvp.choices import METHODS
from trl_zvp.commands.assembly import Assembly
from trl_zvp.commands.check.batches import TIMED_RESPONSES, Batches
from trl_zvp.commands.pool import retire_worker
from trl_zvp.errors import InputError
from trl_zvp.generation.cache import CacheBudget, Request, free_bytes
from trl_zvp.grading.reward import math_reward
from trl_zvp.recipe import parse_recipe
from trl_zvp.trainers import master_weights
from trl_zvp.trainers.dropout import without_dropout
from trl_zvp.trainers.hooks.profiling import ScriptedBatch, StepProfiler

_CHECKPOINT = "run/checkpoint-1"
# Nothing is saved, sent or learned, unless a measurement says so.
_QUIET: dict[str, object] = dict.fromkeys(["save_strategy", "eval_strategy", "logging_strategy"], "no")
_QUIET |= {"report_to": "none", "sft_steps": 0}
_QUIET |= {"learning_rate": 0.0, "lr_scheduler_type": "constant", "log_completions_hub_repo": None}
_QUIET |= dict.fromkeys(
    ["push_to_hub", "log_completions", "eval_on_start", "load_best_model_at_end", "keep_best"], False
)


class Memory(NamedTuple):
    """Sizes are in bytes. `trained` is that of the trained weights, their gradients and the optimiser's state."""

    peak: int
    capacity: int
    trained: int
    has_float32_weights: bool
    longest_prompt: int
    batches: Batches
    checkpoints_activations: bool
    saved_weights: torch.Tensor  # some entries of the trained ones
    checkpoint_size: int


class Gradient(NamedTuple):
    batch: ScriptedBatch
    entries: torch.Tensor
    is_half: bool
    path: str  # through which it was computed


class Timing(NamedTuple):
    batch: ScriptedBatch
    seconds: dict[str, float]


class CheckedRecipe:
    """A recipe, whose settings may be changed until `build`. The file `phase` in `scratch` says what it is doing."""

    def __init__(self, flags: Sequence[str], scratch: Path, **changes: object) -> None:
        self.announce = (scratch / "phase").write_text
        self.announce("loading")
        recipe = parse_recipe(flags, overrides=_QUIET | {"output_dir": str(scratch / "run")} | changes)
        self.args, self.assembly = recipe.args, Assembly(recipe)
        if self.args.device.type not in TIMED_RESPONSES:
            raise InputError(f"check measures on a CPU or a CUDA GPU, and not on {self.args.device.type}.")
        self.method = METHODS[recipe.task.method].with_settings(self.args)
        self.args.prompt_selection, self.args.tied_groups = "in_turn", "train"  # rounds would have no bound

    def shrink(self, responses: int, steps: int) -> None:
        """Make a rollout batch of so many responses one step. With 2 iterations, TRL scores it with the old policy."""
        args = self.args
        is_reused = defaults.is_off_policy(args)
        args.steps_per_generation = args.gradient_accumulation_steps = responses // args.per_device_train_batch_size
        args.generation_batch_size, args.num_iterations, args.max_rollouts = responses, 1 + is_reused, None
        args.max_hours = None
        args.max_steps = (steps - 1) * args.num_iterations + 1

    @contextmanager
    def build(self, stock: bool = False) -> Iterator[tuple[GRPOTrainer, StepProfiler]]:
        """The stock trainer gets the weights' precision and the dropout of ours, so that both do the same work."""
        set_seed(self.args.seed)  # both trainers must draw the same adapter
        with ExitStack() as stack:
            if stock:
                if self.args.use_vllm:  # TRL can't shut its engine down
                    retire_worker()
                trainer = GRPOTrainer(**self.assembly.arguments())
                if self.args.master_weights:
                    master_weights.widen(trainer.model, trainer.ref_model, {})
                if self.args.disable_dropout:
                    stack.enter_context(without_dropout(trainer.model))
            else:
                trainer = stack.enter_context(closing(self.assembly.trainer()))
            yield trainer, StepProfiler(trainer, self.announce)


def _on(trainer: GRPOTrainer, event: str, call: Callable[[], object]) -> None:
    def handle(*_: object, **__: object) -> None:
        call()

    callback = TrainerCallback()
    setattr(callback, event, handle)
    trainer.add_callback(callback)


def _made_up(trainer: GRPOTrainer, prompts: list[list[int]], shortest: int, longest: int) -> ScriptedBatch:
    """Responses of the prompts' own tokens that end properly, and are right and wrong in turn: all give a gradient."""
    rng, tokens = random.Random(0), [token for prompt in prompts for token in prompt]
    responses = [
        [*rng.choices(tokens, k=rng.randint(shortest, longest) - 1), trainer.eos_token_ids[0]] for _ in prompts
    ]
    return ScriptedBatch(prompts, responses, [[float(row % 2)] for row in range(len(prompts))])


def _trained(trainer: GRPOTrainer) -> list[torch.nn.Parameter]:
    return [weight for weight in trainer.model.parameters() if weight.requires_grad]


def _entries(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """Evenly spaced ones of each, since all of a whole model's would be many gigabytes."""
    return torch.cat([each.detach().flatten()[:: each.numel() // 2**16 | 1].float().cpu() for each in tensors])


def _tiny_batch(trainer: GRPOTrainer, prompts: list[list[int]]) -> ScriptedBatch:
    return _made_up(trainer, [prompt[-4:] for prompt in prompts], 2, 4)


def memory(flags: Sequence[str], scratch: Path) -> Memory:
    """One step on a whole rollout batch of the longest prompts and responses, and a checkpoint after it.

    It needs a new process, since the peak is that of the process's whole life.
    """
    checked = CheckedRecipe(flags, scratch, learning_rate=1e-4, save_strategy="steps", save_steps=1)
    args, length = checked.args, checked.args.max_completion_length
    with checked.build() as (trainer, profiler):
        size, updates = args.generation_batch_size, trainer.planned_updates
        budgeted = args.max_rollouts is not None and args.rollouts_in(updates + 1) > args.max_rollouts
        shape = args.per_device_train_batch_size, args.gradient_accumulation_steps, size, args.num_generations
        length_of_run = updates, checked.method.has_rounds, budgeted, args.max_hours
        batches = Batches(*shape, args.num_iterations, *length_of_run, args.device.type)
        trainer.train_dataset = _longest(trainer.train_dataset, trainer.text_tokenizer, size // batches.group)
        trainer.shuffle_dataset, args.max_steps = False, 1

        def make_optimizer_state() -> None:
            checked.announce("update")
            for weight in _trained(trainer):
                weight.grad = torch.zeros_like(weight)
            getattr(trainer.optimizer, "optimizer", trainer.optimizer).step()  # not through fp16's scaler
            trainer.model.zero_grad()

        def longest_responses(prompts: list[list[int]]) -> ScriptedBatch:
            batch = _made_up(trainer, prompts, length, length)
            if not (args.use_vllm or args.use_transformers_continuous_batching):  # these take their cache at the start
                _decode_last_token(trainer, max(prompts, key=len) + batch.responses[0][:-1], size)
            return batch

        # The second micro-batch meets the gradients of the first, and later ones need no more. Empty ones don't count.
        step, full = trainer.training_step, []
        trainer.model.get_input_embeddings().register_forward_pre_hook(
            lambda _, given: full.append(torch.is_grad_enabled() and given[0].numel() > length)
        )
        trainer.training_step = lambda *given: step(*given) if sum(full) < 2 else torch.zeros((), device=args.device)
        profiler.script = longest_responses
        profiler.grades = any(isinstance(reward, torch.nn.Module) for reward in trainer.reward_funcs)
        _on(trainer, "on_train_begin", make_optimizer_state)
        _on(trainer, "on_step_end", partial(checked.announce, "saving"))
        trainer.train()
        peak, capacity = _peak_and_capacity(args.device)

    weights = _trained(trainer)
    state = [value for each in trainer.optimizer.state.values() for value in each.values() if torch.is_tensor(value)]
    return Memory(
        peak=peak,
        capacity=capacity,
        trained=sum(tensor.nbytes for tensor in [*weights, *weights, *state]),
        has_float32_weights=all(weight.dtype == torch.float32 for weight in weights),
        longest_prompt=max(map(len, profiler.batch.prompts)),
        batches=batches,
        checkpoints_activations=args.activation_checkpointing,
        saved_weights=_entries(weights),
        checkpoint_size=sum(path.stat().st_size for path in (scratch / _CHECKPOINT).rglob("*")),
    )


def _longest(data: Dataset, tokenizer: PreTrainedTokenizerBase, count: int) -> Dataset:
    texts = [p if isinstance(p, str) else "\n".join(str(m.get("content")) for m in p) for p in data["prompt"][:]]
    rows = sorted(range(len(texts)), key=lambda row: -len(texts[row].encode()))[: count + 5000]  # worth tokenising
    return data.select(sorted(rows, key=lambda row: -len(tokenizer.encode(texts[row])))[:count])


@torch.no_grad()
def _decode_last_token(trainer: GRPOTrainer, tokens: list[int], rows: int) -> None:
    """Sampling peaks at its last token. Copies of one row's cache get there without the steps before it."""
    model = trainer.model.eval()
    budget = CacheBudget.of(model.config, model.dtype.itemsize, free_bytes(model.device))
    rows = len(budget.admit([Request(tokens, limit=1)] * rows))  # sampling holds back those that don't fit
    ids = torch.tensor([tokens], device=trainer.args.device)
    output = model(input_ids=ids[:, :-1], use_cache=True, logits_to_keep=1)
    cache = next((value for value in output.values() if isinstance(value, Cache)), None)
    if cache is not None:
        cache.reorder_cache(ids.new_zeros(rows))
        ids, options = ids.expand(rows, -1), {"max_new_tokens": 1, "cache_implementation": None, "use_cache": True}
        options = trainer.generation_kwargs | options | {"past_key_values": cache}
        model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
    model.train()


def _peak_and_capacity(device: torch.device) -> tuple[int, int]:
    """In bytes. The capacity leaves out what other programs hold."""
    if device.type == "cuda":
        gpu = max(range(torch.cuda.device_count()), key=torch.cuda.max_memory_reserved)
        return torch.cuda.max_memory_reserved(gpu), torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu)
    used = psutil.Process().memory_info()
    if sys.platform == "win32":
        peak = used.peak_wset
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return peak, psutil.virtual_memory().available + used.rss


def gradient(flags: Sequence[str], scratch: Path, responses: int, ours: ScriptedBatch | None = None) -> Gradient:
    """Our gradient on made-up responses. Given the batch that was `ours`, stock TRL's on the same."""
    exact = {"use_vllm": False, "neftune_noise_alpha": None, "zvp_shape_one_sided": False}
    checked = CheckedRecipe(
        flags, scratch, disable_dropout=True, max_grad_norm=1e30, optim="sgd", optim_args=None, **exact
    )
    checked.shrink(responses, steps=16)  # fp16's scaler may overflow in the first few
    args, batches, found = checked.args, [ours] if ours else [], list[torch.Tensor]()
    if checked.method.advantage_rule != "zvp":  # in a mixed group, only that one has GRPO's advantages
        args.advantage_rule = "grpo"

    def same_batch(prompts: list[list[int]]) -> ScriptedBatch:
        set_seed(0)  # under some losses it matters how TRL shuffles the rows
        ends = [prompt[-(24 + len(prompt) % 16) :] for prompt in prompts]  # quick to score, and still uneven
        batches.append(_made_up(trainer, ends, 4, 24))
        return batches[0]

    def keep_gradient() -> None:
        found.append(_entries(torch.zeros_like(w) if w.grad is None else w.grad for w in _trained(trainer)))
        trainer.control.should_training_stop = not args.fp16 or bool(found[-1].isfinite().all())

    def fill_zero_weights() -> None:
        """While LoRA's B is zero, so is the gradient of its A. By now both trainers hold it in the same precision."""
        set_seed(0)
        for weight in _trained(trainer):
            if not weight.any():
                torch.nn.init.normal_(weight, std=0.01)

    with checked.build(stock=ours is not None) as (trainer, profiler):
        profiler.script = same_batch
        _on(trainer, "on_train_begin", fill_zero_weights)
        _on(trainer, "on_pre_optimizer_step", keep_gradient)
        trainer.train()
    is_half = args.bf16 or args.fp16 or args.tf32 or any(w.dtype.itemsize < 4 for w in trainer.model.parameters())
    head = "tuned" if not ours and trainer.path.head else "stock"
    rows = "packed" if not ours and trainer.path.packed else "padded"
    return Gradient(batches[0], found[-1], bool(is_half), f"the {head} head and {rows} rows")


def resumed_weights(flags: Sequence[str], scratch: Path) -> torch.Tensor:
    """Take a tiny step from the checkpoint that `memory` saved. Gives entries of the weights that it began with."""
    checked, found = CheckedRecipe(flags, scratch, use_vllm=False, max_steps=2, max_rollouts=None, max_hours=None), []
    with checked.build() as (trainer, profiler):
        profiler.script = partial(_tiny_batch, trainer)
        _on(trainer, "on_train_begin", lambda: found.append(_entries(_trained(trainer))))
        trainer.train(str(scratch / _CHECKPOINT))
    return found[0]


def timing(
    flags: Sequence[str], scratch: Path, responses: int, stock: bool = False, on: ScriptedBatch | None = None
) -> Timing:
    """A real step, or one `on` a given batch. A tiny step before it pays for compiling kernels and starting graders."""
    checked = CheckedRecipe(flags, scratch)
    checked.shrink(responses, steps=2)
    if checked.assembly.task.is_math:  # its worker starts only when a response holds an answer
        math_reward(completions=[r"\boxed{\sqrt{4}}"], solution=["2"])

    def choose_batch() -> None:
        if trainer.state.global_step < checked.args.max_steps - 1:
            profiler.script, profiler.grades = partial(_tiny_batch, trainer), not on
        else:
            profiler.script = (lambda _: on) if on else None

    with checked.build(stock) as (trainer, profiler):
        _on(trainer, "on_step_begin", choose_batch)
        trainer.train()
    return Timing(profiler.batch, profiler.seconds)
