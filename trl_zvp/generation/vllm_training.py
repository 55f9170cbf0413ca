"""Mend what TRL gives to vLLM in training: the engine's arguments, and the weights of a model with an adapter."""

import gc
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_bnb_weight
from torch import Tensor

from trl_zvp.generation.adapters import adapted_weight, merged_weight
from trl_zvp.patching import patched

if TYPE_CHECKING:
    from vllm import LLM

Weights = Iterator[tuple[str, Tensor]]
_LAUNCH_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def with_adapter_merged(model: PeftModel, trl_weights: Callable[[], Weights], dtype: torch.dtype) -> Weights:
    """TRL gathers and names the weights. It would round the adapter away, and before 1.20 change the base as well."""
    layers = {adapted_weight(layer): layer for layer in model.modules() if isinstance(layer, LoraLayer)}
    own = {_engine_name(name): weight for name, weight in model.get_base_model().named_parameters()}
    due = {name: list(layers[weight].active_adapters) for name, weight in own.items() if weight in layers}
    never_merged = patched(model, merge_adapter=lambda: None, unmerge_adapter=lambda: None)
    with never_merged, patched(*layers.values(), _active_adapter=[]):
        for name, weight in trl_weights():
            if name in due:
                weight = merged_weight(layers[own[name]], name, dtype, due.pop(name)).to(weight.device)
            elif weight.dtype != dtype and hasattr(own.get(name), "quant_state"):  # TRL 1.16 sends it quantised
                weight = dequantize_bnb_weight(own[name]).to(dtype)
            yield name, weight
    assert not due, f"TRL sent no weight named {next(iter(due))} to vLLM"


def _engine_name(name: str) -> str:
    return name.replace(".base_layer", "").replace("_checkpoint_wrapped_module.", "")


def unset_launch_variables() -> list[str]:
    """TRL sets these for vLLM. A later trainer in this process would take them for a launcher's."""
    return [name for name in _LAUNCH_VARIABLES if name not in os.environ]


def shut_down(llm: "LLM") -> None:
    """vLLM freezes the garbage collector when it starts, so dropping an engine frees neither it nor the model."""
    if core := getattr(llm.llm_engine, "engine_core", None):
        core.shutdown()
    gc.unfreeze()
