"""Choose a trainer's path, and say why."""

import functools
import logging
from dataclasses import replace

import torch
from accelerate.utils import gather_object
from transformers import PreTrainedModel
from trl import GRPOTrainer

from trl_zvp.errors import InputError
from trl_zvp.heads.check import path_fault, runnable_on_cpu
from trl_zvp.heads.forward import ScoringPath, route_forward
from trl_zvp.heads.kernel_check import attention_fault, head_fault
from trl_zvp.heads.layer_check import layer_obstacle
from trl_zvp.heads.layers import accept_packed_rows
from trl_zvp.heads.obstacles import head_obstacle, packing_obstacle, row_obstacle
from trl_zvp.heads.table import HEADS, Head

logger = logging.getLogger(__name__)

_HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_PACKED = "real tokens, each prompt once"


def choose_path(trainer: GRPOTrainer, model: PreTrainedModel, reference: PreTrainedModel | None) -> ScoringPath:
    """Prepare the policy and the reference model, both without their wrappers, for the fastest correct path."""
    args, device = trainer.args, trainer.accelerator.device
    trained = any(parameter.requires_grad for parameter in model.get_output_embeddings().parameters())
    head = HEADS[device.type == "cuda", bool(trained or args.entropy_coef or args.use_adaptive_entropy)]
    no_head = _setting_obstacle(trainer, head) or _router_obstacle(trainer) or head_obstacle(model)
    no_packing = sharing_obstacle(trainer) or _router_obstacle(trainer) or packing_obstacle(model)
    for each in [model] if reference is None else [model, reference]:
        route_forward(each)
        if not no_packing:
            accept_packed_rows(each)

    # Every process takes one path, also where only the first has loaded the weights.
    if not no_packing:
        no_packing = max(gather_object([_layer_obstacle(trainer, model)]), key=bool)
    found = gather_object([_faults(trainer, model, None if no_head else head, not no_packing)])
    in_head, in_packing = (max(faults, key=bool) for faults in zip(*found, strict=True))
    for fault in {in_head, in_packing} - {None}:
        logger.warning("A part of the tuned path is off, because %s.", fault)
    no_head, no_packing = no_head or in_head, no_packing or in_packing
    if no_head and args.entropy_backend == "liger":
        raise InputError(f"entropy_backend='liger' can't be used: {no_head}. Use 'auto' or 'trl'.{head.hint}")
    logger.info("Entropy back end: %s.", f"trl, because {no_head}" if no_head else head.description)
    logger.info("Backbone: %s.", f"padded rows, because {no_packing}" if no_packing else _PACKED)
    compiled = trainer.accelerator.state.dynamo_plugin.backend != "NO"
    return ScoringPath(None if no_head else head, not no_packing, trainer.temperature, compiled)


def sharing_obstacle(trainer: GRPOTrainer) -> str | None:
    """Why every row must run in full, in the update and in generation, whichever attention the model has."""
    if not trainer.args.pack_tokens:
        return "pack_tokens is off"
    if is_partitioned(trainer):
        return "DeepSpeed ZeRO-3 partitions the weights, so it can't be checked"
    if trainer.args.neftune_noise_alpha is not None:
        return "NEFTune scales its noise by the length of the row"
    if not trainer.args.disable_dropout and any(getattr(x, "attention_dropout", 0) for x in trainer.model.modules()):
        return "the model's attention has dropout"
    return row_obstacle(trainer.model)


def _router_obstacle(trainer: GRPOTrainer) -> str | None:
    """That loss is taken over each of TRL's micro-batches as a whole, with every copy of a prompt in it."""
    if trainer.aux_loss_enabled:
        return "the mixture of experts has an auxiliary loss, which router_aux_loss_coef=0 turns off"
    return None


def _layer_obstacle(trainer: GRPOTrainer, model: PreTrainedModel) -> str | None:
    if trainer.is_fsdp_enabled and model.device.type == "meta":
        return None
    with runnable_on_cpu(model) if model.device.type == "cpu" else trainer.accelerator.autocast():
        return layer_obstacle(model)


def _faults(
    trainer: GRPOTrainer, model: PreTrainedModel, head: Head | None, packed: bool
) -> tuple[str | None, str | None]:
    """What goes wrong in the head, and in packing: first in their kernels, then in the whole model."""
    device, config = trainer.accelerator.device, model.config.get_text_config()
    dtype = _HALF_DTYPES.get(trainer.args.mixed_precision, model.dtype)
    in_head = None if head is None else head_fault(head, config, device, dtype)
    in_packing = attention_fault(model, device, dtype) if packed else None
    path = ScoringPath(None if in_head else head, packed and not in_packing, trainer.temperature)
    half_precision = bool(trainer.args.tf32) or min(dtype.itemsize, model.dtype.itemsize) < 4
    fault = functools.partial(_model_fault, trainer, model, half_precision)
    if found := fault(path):
        if head_alone := fault(replace(path, packed=False)):
            return head_alone, in_packing or fault(replace(path, head=None))
        return in_head, found
    return in_head, in_packing


def _model_fault(trainer: GRPOTrainer, model: PreTrainedModel, half_precision: bool, path: ScoringPath) -> str | None:
    if (path.head is None and not path.packed) or (trainer.is_fsdp_enabled and model.device.type == "meta"):
        return None
    if model.device.type != "cpu" or trainer.accelerator.device.type == "cpu":
        with trainer.accelerator.autocast():
            return path_fault(path, model, half_precision)
    # FSDP and DeepSpeed move the model when training starts, and whole it may not fit. The GPU's kernels are already
    # checked, so the CPU's can stand in for them.
    head = path.head and HEADS[False, path.head.differentiable is not None]
    with runnable_on_cpu(model):
        return path_fault(replace(path, head=head), model, half_precision)


def is_partitioned(trainer: GRPOTrainer) -> bool:
    return getattr(trainer.accelerator.state.deepspeed_plugin, "zero_stage", None) == 3


def _setting_obstacle(trainer: GRPOTrainer, head: Head) -> str | None:
    args, device = trainer.args, trainer.accelerator.device.type
    if args.entropy_backend == "trl":
        return "it was asked for"
    if args.cast_lm_head_to_fp32:
        return "cast_lm_head_to_fp32 is set"
    if is_partitioned(trainer):
        return "DeepSpeed ZeRO-3 partitions the LM head"
    if args.use_vllm and getattr(trainer.vllm_generation, "return_sampling_mask", False):
        return "log-probabilities are normalised over vLLM's top-k or top-p candidates"
    if args.entropy_backend == "auto" and device not in ("cpu", "cuda"):
        return f"no other head is tuned for {device}"
    if args.entropy_backend == "auto" and device == "cuda" and head.differentiable is not None:
        return "the head's weight or the entropy needs a gradient, which TRL's Triton kernel gives"
    return None
