"""Choose and install the head that gives a trainer its log-probabilities and entropy."""

import functools
import logging

import torch
from accelerate.utils import is_peft_model
from trl import GRPOTrainer

from trl_zvp import liger_head
from trl_zvp.errors import InputError
from trl_zvp.shared_prompts import can_share_prompts

logger = logging.getLogger(__name__)


def install_backend(trainer: GRPOTrainer) -> str:
    """Route the policy and the reference model as `args.entropy_backend` asks. Returns `"liger"` or `"trl"`."""
    args, device = trainer.args, trainer.accelerator.device
    model = trainer.model.get_base_model() if is_peft_model(trainer.model) else trainer.model
    dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else model.dtype

    if args.entropy_backend == "trl":
        reason: str | None = "it was asked for"
    elif args.entropy_backend == "auto" and not liger_head.liger_is_faster(device, dtype):
        reason = f"Liger has no native kernel installed for {device} in {dtype}"
    else:
        reason = (
            _setting_obstacle(trainer)
            or liger_head.model_obstacle(model)
            or liger_head.device_obstacle(device, dtype, model.get_output_embeddings().in_features)
        )
    if reason and args.entropy_backend == "liger":
        raise InputError(f"entropy_backend='liger' can't be used: {reason}. Use 'auto' or 'trl'.")

    if reason:
        logger.info("Entropy back end: trl, because %s.", reason)
        liger_head.route_forward(model, None)
        return "trl"

    logger.info("Entropy back end: liger.")
    # NEFTune's noise is drawn for each row and scaled by the row's length.
    share = args.neftune_noise_alpha is None and can_share_prompts(model)
    forward = functools.partial(liger_head.liger_forward, temperature=trainer.temperature, share_prompts=share)
    liger_head.route_forward(model, forward)
    if trainer.ref_model is not None:
        liger_head.route_forward(trainer.accelerator.unwrap_model(trainer.ref_model), forward)
    return "liger"


def _setting_obstacle(trainer: GRPOTrainer) -> str | None:
    args = trainer.args
    if args.cast_lm_head_to_fp32:
        return "cast_lm_head_to_fp32 is set"
    if trainer.aux_loss_enabled:
        return "the mixture of experts has an auxiliary loss"
    if getattr(trainer.accelerator.state.deepspeed_plugin, "zero_stage", None) == 3:
        return "DeepSpeed ZeRO-3 partitions the LM head"
    if args.use_vllm and getattr(trainer.vllm_generation, "return_sampling_mask", False):
        return "log-probabilities are normalised over vLLM's top-k or top-p candidates"
    return None
