"""Run the supervised stage as the first part of one run, with a held-out score before and after it."""

import sys
import time
from pathlib import Path

import torch
from accelerate.utils import broadcast_object_list, is_peft_model, set_seed
from datasets import Dataset
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from trl import is_conversational

from trl_zvp.data.columns import worked_responses
from trl_zvp.data.images import has_images
from trl_zvp.data.overlap import problem_keys
from trl_zvp.errors import InputError
from trl_zvp.store.loading import end_of_turn_token
from trl_zvp.trainers import supervised
from trl_zvp.trainers.hooks.publishing import PublishingHooks
from trl_zvp.trainers.hooks.sampling import second_trainer

_REFERENCE = "reference.pt"


class SupervisedHooks(PublishingHooks):
    """RL begins with the stage's weights, which become `checkpoint-0`. A run that ends sooner starts anew."""

    _stage_logs: tuple[dict[str, float], ...] = ()  # until the Trainer has made the state of this run
    _stage_metrics: dict[str, float] | None = None

    @property
    def has_supervised_stage(self) -> bool:
        return self.args.sft_column is not None and self.args.sft_steps != 0

    def run_supervised_stage(self) -> None:
        """Its time counts against the budget."""
        began, args = time.monotonic(), self.args
        examples = self._worked_examples()
        steps = supervised.planned_steps(args, len(examples))
        earlier_logs = len(self.state.log_history)
        start = self.evaluate() if self.eval_dataset is not None else None
        start_logs = self.state.log_history[earlier_logs:]
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        start_weights = [weight.detach().to("cpu", copy=True) for weight in trained] if args.keep_best else []

        self._say(f"Supervised stage: {steps} updates on {len(examples):,} worked responses from {args.sft_column!r}.")
        self.forget_preparation()
        training_began = time.monotonic()
        with second_trainer(by_itself=False):
            supervised.train_supervised(self.model, self.text_tokenizer, examples, args)
        update_seconds = time.monotonic() - training_began
        set_seed(args.seed, device_specific=True)
        self.weights_changed()
        self.stage = "sft"

        summary: dict[str, float] = {"step": 0, "sft_steps": steps, "sft_examples": len(examples)}
        if start is not None:
            self._stage_metrics = after = self.evaluate()
            for log in self.state.log_history[earlier_logs:]:
                summary |= {name.replace("eval", "sft", 1): x for name, x in log.items() if name.startswith("eval_")}
            if args.keep_best and self._is_worse(after, start):
                self._say("That stage lowered the held-out score, so keep_best goes on from the starting model.")
                for weight, stored in zip(trained, start_weights, strict=True):
                    weight.data.copy_(stored)
                self.weights_changed()
                self._stage_metrics, summary["sft_undone"] = start, 1
        self._stage_logs = (*start_logs, summary)
        self._anchor_reference()
        self.budget.restart(*broadcast_object_list([time.monotonic() - began, update_seconds]))

    def _say(self, text: str) -> None:
        if self.is_world_process_zero():
            print(text, file=sys.stderr, flush=True)

    def _is_worse(self, metrics: dict[str, float], other: dict[str, float]) -> bool:
        name = "eval_" + self.args.metric_for_best_model.removeprefix("eval_")
        return metrics[name] < other[name] if self.args.greater_is_better else metrics[name] > other[name]

    def _worked_examples(self) -> Dataset:
        """With the very prompt tokens that sampling gives the model, and an end token at which it stops."""
        data, column, tokenizer = self.train_dataset, self.args.sft_column, self.text_tokenizer
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise InputError("sft_column can't be used with FSDP or DeepSpeed. Run TRL's SFTTrainer first.")
        if not isinstance(data, Dataset) or has_images(data) or self.environment_factories:
            raise InputError("sft_column needs prompts of text in a Dataset, and no stream, images or environment.")

        texts = worked_responses(data, column)
        held_out = {key for each in self.held_out_sets if isinstance(each, Dataset) for key in problem_keys(each)}
        keys = problem_keys(data)
        end = end_of_turn_token(tokenizer) if is_conversational(data[0]) else None
        end = end if end in self.end_tokens else tokenizer.eos_token_id
        responses = {
            row: [*tokenizer.encode(text.removesuffix(tokenizer.decode([end])), add_special_tokens=False), end]
            for row, text in enumerate(texts)
            if text is not None and keys[row] not in held_out
        }
        if not responses:
            raise InputError(f"Every problem with a worked response in {column!r} is among the held-out problems.")

        limit = self.max_completion_length or sys.maxsize
        rows = [row for row, tokens in responses.items() if len(tokens) <= limit]
        if len(rows) < len(responses) / 2:
            raise InputError(
                f"Most worked responses in {column!r} are longer than max_completion_length={limit}, so RL would cut "
                f"off what they teach. The longest has {max(map(len, responses.values())):,} tokens. Raise the limit."
            )
        if len(rows) < len(responses):
            self._say(f"Leaving out {len(responses) - len(rows):,} worked responses of more than {limit} tokens.")
        prompts = self.prompt_ids(list(data.select(rows)["prompt"]))
        return supervised.as_examples(prompts, [responses[row] for row in rows])

    def _anchor_reference(self) -> None:
        """A KL term must hold the policy near the stage's model. Held near the start, it would unlearn the stage."""
        if self.beta == 0:
            return
        if is_peft_model(self.model):
            if "ref" not in self.model.peft_config:  # the adapter that TRL takes for the reference
                self.model.add_adapter("ref", self.model.active_peft_config)
            weights = get_peft_model_state_dict(self.model, adapter_name=self.model.active_adapter)
            set_peft_model_state_dict(self.model, weights, adapter_name="ref")
        else:
            self.accelerator.unwrap_model(self.ref_model).load_state_dict(self.model.state_dict())

    def _run_epoch(self, *args: object, **kwargs: object) -> None:
        if self._stage_logs:
            self.state.log_history[:0], self._stage_logs = self._stage_logs, ()
            if self.args.load_best_model_at_end and self._stage_metrics:
                self.offer_the_start(self._stage_metrics)
            elif self.args.save_strategy != "no":
                self._save_checkpoint(self.model_wrapped, trial=None)
        super()._run_epoch(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.has_supervised_stage and self.ref_model is not None and self.args.should_save:
            torch.save(self.accelerator.unwrap_model(self.ref_model).state_dict(), Path(output_dir, _REFERENCE))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and self.ref_model is not None and (path := Path(checkpoint, _REFERENCE)).exists():
            weights = torch.load(path, map_location="cpu", weights_only=True)
            self.accelerator.unwrap_model(self.ref_model).load_state_dict(weights)
