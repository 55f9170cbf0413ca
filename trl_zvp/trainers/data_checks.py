"""Refuse data that a trainer would fail on later."""

import torch
from datasets import Dataset
from trl import GRPOTrainer

from trl_zvp.data.context import context_size, require_fit
from trl_zvp.grading.calls import require_columns


def require_fitting_data(trainer: GRPOTrainer, source: str, data: object) -> None:
    """Before the first rollout: the columns that the rewards need, and prompts that fit the model."""
    if isinstance(data, dict):
        for name, part in data.items():
            require_fitting_data(trainer, f"{source}[{name!r}]", part)
    if not isinstance(data, Dataset) or not len(data) or trainer.rollout_func:  # that adds columns of its own
        return
    for function, name in zip(trainer.reward_funcs, trainer.reward_func_names, strict=True):
        if not isinstance(function, torch.nn.Module):
            require_columns(function, name, list(data[0]))
    if data.format["type"] is None and "prompt" in data.column_names:
        size, tokenizer = context_size(trainer.model.config), trainer.text_tokenizer
        if trainer.use_vllm and trainer.vllm_mode == "colocate":
            engine_size = trainer.vllm_generation.llm.llm_engine.model_config.max_model_len
            if engine_size < (size or engine_size + 1):
                size, source = engine_size, f"With vllm_max_model_length={engine_size}, {source}"
        require_fit(source, enumerate(data["prompt"][:]), tokenizer, trainer.chat_template_kwargs, size)
