"""Puts TRL's scoring and sampling on the tuned path."""

from contextlib import ExitStack
from typing import Any

import torch
from accelerate.utils import is_peft_model
from trl import GRPOTrainer

from trl_zvp.heads import adapters
from trl_zvp.heads.choice import choose_path
from trl_zvp.heads.live_rows import live_rows_only
from trl_zvp.heads.micro_batches import regroup


class TunedTrainer(GRPOTrainer):
    _buffered_inputs: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._bare_model = self.model.get_base_model() if is_peft_model(self.model) else self.model
        reference = None if self.ref_model is None else self.accelerator.unwrap_model(self.ref_model)
        self.path = choose_path(self, self._bare_model, reference)
        self.entropy_backend = "trl" if self.path.head is None else "liger"

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        with adapters.input_casts(self.model, enabled=not self.accelerator.native_amp):
            return super().training_step(*args, **kwargs)

    def _prepare_inputs(self, generation_batch: Any) -> dict[str, Any]:
        before = self._buffered_inputs
        with adapters.input_casts(self.model, enabled=True):
            inputs = super()._prepare_inputs(generation_batch)
        if self._buffered_inputs is before or not self.path.packed:
            return inputs
        self._buffered_inputs = regroup(self._buffered_inputs, self.args)
        return self._buffered_inputs[self._step % self.args.steps_per_generation]

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        return batch | {"row": torch.arange(len(inputs), device=self.accelerator.device)}

    def _generate_single_turn(self, prompt_ids: Any, images: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as savings:
            if not (self.use_vllm or self.args.use_transformers_continuous_batching):
                if self.args.merge_adapter_for_sampling and not (self.is_fsdp_enabled or self.is_deepspeed_enabled):
                    savings.enter_context(adapters.merged(self.model))
                if self.path.packed and not images:
                    savings.enter_context(live_rows_only(self._bare_model, self.generation_config))
            return super()._generate_single_turn(prompt_ids, images, *args, **kwargs)

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        bound = self.path.bind(model, with_entropy=kwargs.get("compute_entropy", len(args) > 4))
        return super()._get_per_token_logps_and_entropies(bound, *args, **kwargs)
