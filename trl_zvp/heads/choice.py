"""Choose a trainer's path, and say why."""

import logging
from typing import Any

import torch

from trl_zvp.errors import InputError
from trl_zvp.heads.attention import accept_packed_rows
from trl_zvp.heads.check import path_fault
from trl_zvp.heads.forward import ScoringPath, route_forward
from trl_zvp.heads.obstacles import head_obstacle, packing_obstacle
from trl_zvp.heads.table import HEADS

logger = logging.getLogger(__name__)


def choose_path(trainer: Any, model: Any, reference: Any) -> ScoringPath:
    """Prepare the policy and the reference model, both without their wrappers, for the fastest correct path."""
    args, device = trainer.args, trainer.accelerator.device
    trained = any(parameter.requires_grad for parameter in model.get_output_embeddings().parameters())
    head = HEADS[device.type == "cuda", bool(trained or args.entropy_coef or args.use_adaptive_entropy)]
    no_head = _setting_obstacle(trainer) or head_obstacle(model)
    if args.entropy_backend == "auto":
        no_head = no_head or _preference_for_trl(device, model, one_pass=head.differentiable is None)
    no_packing = packing_obstacle(model)
    if args.neftune_noise_alpha is not None:
        no_packing = "NEFTune scales its noise by the length of the row"
    if _is_partitioned(trainer):
        no_packing = "DeepSpeed ZeRO-3 partitions the weights, so it can't be checked"
    if not args.pack_tokens:
        no_packing = "pack_tokens is off"
    for each in [model] if reference is None else [model, reference]:
        route_forward(each)
        if not no_packing:
            accept_packed_rows(each)

    compiled = trainer.accelerator.state.dynamo_plugin.backend != "NO"

    def path() -> ScoringPath:
        return ScoringPath(None if no_head else head, not no_packing, trainer.temperature, compiled)

    def fault(candidate: ScoringPath) -> str | None:
        if candidate.head is None and not candidate.packed:
            return None
        with trainer.accelerator.autocast():
            return path_fault(candidate, model, args.bf16 or args.fp16 or args.tf32 or model.dtype.itemsize < 4)

    if found := fault(path()):
        no_head = no_head or fault(ScoringPath(head, False, trainer.temperature))
        no_packing = no_packing or fault(path())
        logger.warning("A part of the tuned path is off, because %s.", found)
    if no_head and args.entropy_backend == "liger":
        hint = ' On Hopper a trained head needs bf16 and `pip install "liger-kernel[cutedsl]"`.' * (
            device.type == "cuda"
        )
        raise InputError(f"entropy_backend='liger' can't be used: {no_head}. Use 'auto' or 'trl'.{hint}")
    logger.info("Entropy back end: %s.", f"trl, because {no_head}" if no_head else f"liger ({head.description})")
    logger.info(
        "Backbone: %s.", f"padded rows, because {no_packing}" if no_packing else "real tokens, each prompt once"
    )
    return path()


def _preference_for_trl(device: torch.device, model: Any, one_pass: bool) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return f"no other head is tuned for {device.type}"
    if model.device.type != device.type:
        return f"the model isn't on {device.type} yet, so no other head can be checked there"
    if device.type == "cuda" and not one_pass:
        return "the head's weight or the entropy needs a gradient, which TRL's Triton kernel gives"
    return None


def _is_partitioned(trainer: Any) -> bool:
    return getattr(trainer.accelerator.state.deepspeed_plugin, "zero_stage", None) == 3


def _setting_obstacle(trainer: Any) -> str | None:
    args = trainer.args
    if args.entropy_backend == "trl":
        return "it was asked for"
    if args.cast_lm_head_to_fp32:
        return "cast_lm_head_to_fp32 is set"
    if trainer.aux_loss_enabled:
        return "the mixture of experts has an auxiliary loss"
    if _is_partitioned(trainer):
        return "DeepSpeed ZeRO-3 partitions the LM head"
    if args.use_vllm and getattr(trainer.vllm_generation, "return_sampling_mask", False):
        return "log-probabilities are normalised over vLLM's top-k or top-p candidates"
    return None
