"""The one path from rows of data to judged groups. Training, the probe, `eval` and `compare` all take it."""

import asyncio
import copy
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self
from unittest.mock import patch

import torch
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import gather_object
from trl import GRPOConfig
from trl.trainer.utils import is_async_callable

from trl_zvp.generation.limits import Tokens
from trl_zvp.generation.local import without_adapter
from trl_zvp.generation.prompts import Prompt
from trl_zvp.grading.calls import checked
from trl_zvp.grading.extract import opens_think
from trl_zvp.heads.micro_batches import chunks
from trl_zvp.method.classifier import GroupClassifier
from trl_zvp.method.rollouts import Episode, Rollouts
from trl_zvp.patching import patched
from trl_zvp.trainers.hooks.generating import GenerationHooks
from trl_zvp.trainers.hooks.replay import take_row

Example = dict[str, object]  # a row of a data set
Examples = list[Example]
_Grade = Callable[[Examples, list[Prompt], list[Prompt], Tokens], torch.Tensor]
_LAUNCHERS_VARIABLES = r"(LOCAL_)?(RANK|WORLD_SIZE)$|ACCELERATE_"
_LOOPS: dict[int, asyncio.AbstractEventLoop] = {}  # by process


@contextmanager
def second_trainer(by_itself: bool) -> Iterator[None]:
    """A trainer built within this leaves the global state of any other as it was. `by_itself`, it is one process."""
    with ExitStack() as stack:
        for state in (AcceleratorState, PartialState, GradientState):
            stack.enter_context(patch.dict(state._shared_state, clear=by_itself))
        if by_itself:
            own = {name: x for name, x in os.environ.items() if not re.match(_LAUNCHERS_VARIABLES, name)}
            stack.enter_context(patch.dict(os.environ, own, clear=True))
        yield


class _Sampled(Exception):
    """Leaves TRL's call with the judged groups, before it runs the model on them."""


class SamplingHooks(GenerationHooks):
    """`GRPOTrainer` as far as judged groups. Its `args` are a `MonitoredGRPOConfig`."""

    def __init__(self, model: str | torch.nn.Module, reward_funcs: object, *args: object, **kwargs: object) -> None:
        # TRL adds to the list of rewards, which may be the next trainer's too.
        super().__init__(model, list(reward_funcs) if isinstance(reward_funcs, list) else reward_funcs, *args, **kwargs)
        if hasattr(self, "async_loop"):  # a reward's semaphore or client is tied to the first loop that it meets
            self.async_loop: Any = _LOOPS.setdefault(os.getpid(), self.async_loop)
        self.classifier = GroupClassifier(self.reward_func_names, self.reward_weights, self.args)

    @classmethod
    def for_scoring(cls, model: torch.nn.Module, args: GRPOConfig, **arguments: object) -> Self:
        """Around a model that is only sampled, so it may be one that TRL would refuse to train."""
        args._n_gpu = min(args.n_gpu, 1)  # the model is spread over the GPUs, not copied
        with patch("transformers.trainer.validate_quantization_for_training"):
            hooks = cls(without_adapter(model), args=args, **arguments)
        hooks.sample_from(model)
        return hooks

    @property
    def group_size(self) -> int:
        return self.num_generations if self.model.training else self.num_generations_eval

    def responses_to(self, rows: Examples) -> Examples:
        """This process's share of a group for each row, as TRL shares a batch."""
        repeated = [row for row in rows for _ in range(self.group_size)]
        share, first = len(repeated) // self.accelerator.num_processes, self.accelerator.process_index
        return [copy.deepcopy(row) for row in repeated[first * share : (first + 1) * share]]

    def roll_out(self, examples: Examples) -> Rollouts:
        """Sample, grade and judge one response for each example, without running the model on them afterwards."""
        generate, grade = self._generate, self._calculate_rewards

        def sample_and_leave(prompts: list[Prompt]) -> None:
            raise _Sampled(self._judged(examples, prompts, generate(prompts), grade, whole=self.model.training))

        # TRL sets up the environments and tools at the start of this method, and nowhere else.
        try:
            with patched(self, _generate=sample_and_leave):
                super()._generate_and_score_completions(examples)
        except _Sampled as sampled:
            self._pending_extra_logs.clear()
            if not self.model.training:
                self._pending_metrics.clear()
            return sampled.args[0]
        raise AssertionError("TRL no longer calls _generate")

    def _judged(
        self, examples: Examples, prompts: list[Prompt], generated: tuple[Any, ...], grade: _Grade, whole: bool
    ) -> Rollouts:
        """Grade what `_generate` returned, and judge the groups of all processes. `whole` episodes can be replayed."""
        prompt_ids, responses, masks, completions, *rest = generated
        for index, example in enumerate(examples):  # what a rollout_func returned beside the tokens
            example.update({k: v[index] if isinstance(v, list) else v for k, v in rest[-3].items() if v != []})
        named = zip(self.reward_funcs, self.reward_func_names, strict=True)
        functions = [f if isinstance(f, torch.nn.Module) else checked(f, n, is_async_callable(f)) for f, n in named]
        examples = self._noting_open_thoughts(examples, prompt_ids, responses)
        with patched(self, reward_funcs=functions):
            rewards = grade(examples, prompts, completions, responses)
        cells = {name: values for name, values in self._pending_extra_logs.items() if len(values) == len(prompts)}
        episodes = []
        for i, prompt in enumerate(prompts):
            logged = {name: values[i] for name, values in cells.items()}
            episode = Episode(prompt_ids[i], responses[i], masks and masks[i], completions[i], logged)
            if whole:
                episode = episode._replace(prompt=prompt, rest=tuple(take_row(value, i) for value in rest))
            episodes.append(episode)
        # A group may span processes. TRL has gathered the rewards.
        episodes, size = gather_object(episodes), self.group_size
        endings = {*self.end_tokens, self._tokenizer.pad_token_id}
        lengths = torch.tensor([episode.length for episode in episodes]).view(-1, size)
        cut_off = torch.tensor([episode.token_ids[-1] not in endings for episode in episodes]).view(-1, size)
        self.classifier.weigh_by(self.reward_weights)
        rollouts = self.classifier(
            rewards.cpu().unflatten(0, (-1, size)), lengths, cut_off, remember=self.model.training
        )
        return replace(rollouts, episodes=chunks(episodes, size))

    def _noting_open_thoughts(self, examples: Examples, prompts: Tokens, responses: Tokens) -> Examples:
        """Tell `math_reward` of a `<think>` that the chat template opened, which its other arguments don't show."""
        decode = self.reasoning.with_special_tokens
        opening = {ids: opens_think(decode(list(ids))) for ids in set(map(tuple, prompts))}
        if not any(opening.values()):
            return examples
        return [
            example | {"prompt_opens_think": opening[tuple(p)] and "</think>" not in decode(r)}
            for example, p, r in zip(examples, prompts, responses, strict=True)
        ]
