"""Time the phases of a step, and swap its responses and rewards, alike in stock `GRPOTrainer` and in ours."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import TrainerCallback
from trl import GRPOTrainer

from trl_zvp.patching import patched


class ScriptedBatch(NamedTuple):
    """A rollout batch as plain lists. A row of `rewards` has a value for each function, or one for all."""

    prompts: list[list[int]]
    responses: list[list[int]]
    rewards: list[list[float]]
    masks: list[list[int]] | None = None


class StepProfiler(TrainerCallback):
    """Attaches itself to a trainer. `announce` is told when "sampling", "grading" and the "update" begin.

    Attributes:
        script: Gives the batch to train on from the prompts' tokens, or is `None` for the trainer's own. Unlike a
            `rollout_func`, it follows two tokens of real sampling, so templates, tools and vLLM do what they always do.
        grades: Whether the reward functions run on a scripted batch too.
        batch: The latest rollout batch.
        seconds: Of the latest step, if it began with sampling.
    """

    def __init__(self, trainer: GRPOTrainer, announce: Callable[[str], object]) -> None:
        self.script: Callable[[list[list[int]]], ScriptedBatch] | None = None
        self.grades, self.batch = False, ScriptedBatch([], [], [])
        self.seconds: dict[str, float] = {}
        self._trainer, self._announce, self._since = trainer, announce, 0.0
        self._sample, self._grade = trainer._generate, trainer._calculate_rewards
        self._score = trainer._generate_and_score_completions
        trainer._generate, trainer._calculate_rewards = self._sampled, self._graded
        trainer._generate_and_score_completions = self._scored
        trainer.add_callback(self)

    def _lap(self, phase: str) -> None:
        if self._trainer.args.device.type == "cuda":
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.seconds[phase], self._since = self.seconds.get(phase, 0.0) + now - self._since, now

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._lap("before")
        self.seconds = {}

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        self._lap("passes")

    def on_step_end(self, *_: object, **__: object) -> None:
        self._lap("optimizer")

    def _scored(self, inputs: list[dict[str, object]]) -> dict[str, torch.Tensor]:
        self._announce("sampling")
        batch = self._score(inputs)
        self._lap("scoring")  # the old policy's and the reference model's log-probabilities
        return batch

    def _sampled(self, prompts: list[object]) -> tuple[Any, ...]:
        trainer = self._trainer
        if self.script:
            engine = trainer.vllm_generation if trainer.use_vllm else trainer.generation_config
            name = "max_completion_length" if trainer.use_vllm else "max_new_tokens"
            with patched(engine, **{name: 2}):
                generated = self._sample(prompts)
            self.batch = self.script(generated[0])
            generated = self._swapped(generated)
        else:
            generated = self._sample(prompts)
            self.batch = ScriptedBatch(generated[0], generated[1], [], generated[2])
        self._lap("sampling")
        self._announce("update")
        return generated

    def _swapped(self, generated: tuple[Any, ...]) -> tuple[Any, ...]:
        prompts, responses, _, masks = self.batch
        completions, log_probs, *rest = generated[3:]
        texts = self._trainer.processing_class.batch_decode(responses, skip_special_tokens=True)
        completions = (
            texts if isinstance(completions[0], str) else [[{"role": "assistant", "content": t}] for t in texts]
        )
        if len(rest) > 3 and rest[0]:  # vLLM's candidates for each token, which must include the token
            rest[0] = [[[token, *row[0][1:]] for token in ids] for row, ids in zip(rest[0], responses, strict=True)]
        return prompts, responses, masks, completions, log_probs and [[0.0] * len(ids) for ids in responses], *rest

    def _graded(self, *args: object) -> torch.Tensor:
        self._lap("scoring")
        self._announce("grading")
        if self.grades or not self.script:
            rewards = self._grade(*args)
        if self.script:
            rewards = torch.tensor(self.batch.rewards, device=self._trainer.args.device)
            rewards = rewards.expand(-1, len(self._trainer.reward_funcs)).clone()
        self.batch = self.batch._replace(rewards=rewards.tolist())
        self._lap("grading")
        self._announce("update")
        return rewards
