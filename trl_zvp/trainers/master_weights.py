"""Hold the trained weights in float32. An RL update is smaller than half a step of bf16, and would round away."""

import functools

import torch
from accelerate.utils import is_peft_model, recursively_apply
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn


def trained_weights(model: object) -> dict[nn.Parameter, Tensor]:
    """An adapter's weights as they are now. TRL casts those of a quantised model to bf16 when it is built."""
    if not isinstance(model, nn.Module) or not is_peft_model(model):
        return {}
    return {weight: weight.data for weight in model.parameters() if weight.requires_grad}


def widen(model: nn.Module, reference: nn.Module | None, as_given: dict[nn.Parameter, Tensor]) -> bool:
    """Cast in place, and say whether anything was in half precision. `as_given` is from `trained_weights`."""
    narrow = {weight for weight in model.parameters() if weight.requires_grad and weight.dtype.itemsize == 2}
    if not narrow:
        return False
    if not is_peft_model(model):
        for each in (model, reference):  # an unchanged policy must have no KL from its reference
            if each is not None:
                each.float()
        return True

    in_adapters = {
        id(part) for layer in model.modules() if isinstance(layer, BaseTunerLayer) for part in layer.modules()
    }
    for module in model.modules():
        own = [weight for weight in module.parameters(recurse=False) if weight in narrow]
        if own and id(module) not in in_adapters and not any(module.children()):
            _run_in_float32(module, own[0].dtype)
    for weight in narrow:
        given = as_given.get(weight, weight.data).to(weight.device)
        is_unchanged = given.to(weight.dtype).equal(weight)
        weight.data = (given if is_unchanged else weight.data).float()
    return True


def _run_in_float32(module: nn.Module, around: torch.dtype) -> None:
    """For a layer that is trained whole, as in `modules_to_save`. An adapter's own layers cast for themselves."""
    module.register_forward_pre_hook(functools.partial(_cast_last, torch.float32))
    module.register_forward_hook(functools.partial(_cast_last, around))


def _cast_last(dtype: torch.dtype, *hook_arguments: object) -> object:
    return recursively_apply(lambda x: x.to(dtype) if x.is_floating_point() else x, hook_arguments[-1])
