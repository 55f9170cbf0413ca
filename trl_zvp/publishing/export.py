"""`trl-zvp export`: merge an adapter into a model that needs neither PEFT nor this package."""

import logging
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCard
from transformers import BitsAndBytesConfig

from trl_zvp.errors import InputError, ZVPWarning, require_choice
from trl_zvp.publishing import card, scores, usage
from trl_zvp.store.fingerprint import fingerprint_of, fixed_tokens, log_probabilities
from trl_zvp.store.folders import owning
from trl_zvp.store.loading import SavedModel
from trl_zvp.store.saved_models import model_file, weight_files
from trl_zvp.store.setup import write_setup

logger = logging.getLogger(__name__)


def export_model(
    run: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    dtype: str = "float32",
    trust_remote_code: bool = False,
    base_model: str | os.PathLike[str] | None = None,
) -> Path:
    """Write the adapter in `run`, merged into its base model, to `output_dir`, and return that folder.

    A QLoRA adapter is merged into the 4-bit weights that it was trained on. A `dtype` of half precision rounds away
    much of a small adapter, and the loss is measured and reported. `base_model` says where the base is, if it moved.
    """
    require_choice("dtype", dtype, ("float32", "bfloat16", "float16"))
    saved, folder = (
        SavedModel(os.fspath(run), None, trust_remote_code, os.fspath(base_model or "") or None),
        Path(output_dir),
    )
    if saved.base is None:
        raise InputError(f"{saved.name} is a full model, which transformers and vLLM load as it is.")
    if weight_files(folder):
        raise InputError(f"{folder} already holds a model. Use another output_dir.")
    setup, tokenizer = saved.setup, saved.tokenizer()
    options = {"device_map": "cpu", "dtype": setup.get("dtype", "float32")}
    if setup.get("quantization"):
        options["quantization_config"] = BitsAndBytesConfig.from_dict(setup["quantization"])
    with owning(folder), torch.no_grad():
        merged, loss = _merged(saved.load(in_float32=True, **options), saved.name, fixed_tokens(tokenizer), dtype)
        is_chat = isinstance(setup.get("task", {}).get("template"), list)
        merged.generation_config.eos_token_id = saved.end_tokens(tokenizer, is_chat)
        merged.generation_config.pad_token_id = tokenizer.pad_token_id
        merged.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        if setup:
            own = {"quantization": None, "base": None, "adapter": None, "dtype": dtype}
            write_setup(folder, setup | own | {"behaviour": fingerprint_of(merged, tokenizer)})
    note = "These weights are an adapter merged into its base model."
    if loss is not None:
        said = f"Rounding to {dtype} moves the log-probabilities by {loss:.0%} of the adapter's own effect on them."
        note += f" {said}"
        if loss > 0.05:
            warnings.warn(f"{said} Export in float32 to keep all of the training.", ZVPWarning, stacklevel=2)
        else:
            logger.info(said)
    _write_card(saved, folder, dtype, note)
    return folder


def _merged(model: Any, name: str, ids: list[int], dtype: str) -> tuple[Any, float | None]:
    """The plain model in `dtype`, and the error from that rounding as a share of what the adapter does."""
    if model.active_peft_config.is_prompt_learning:
        raise InputError(
            f"{name} holds learned prompt tokens, which can't be merged into weights. Publish it as it is."
        )
    trained = log_probabilities(model, ids)
    with model.disable_adapter():
        untrained = log_probabilities(model, ids)

    def distance(other: torch.Tensor) -> float:
        return float((trained.exp() * (other - trained).square()).sum(dim=1).mean().sqrt())

    # A change of the embeddings must not reach a head that shares them.
    seen = set()
    for module in model.modules():
        if isinstance(weight := module._parameters.get("weight"), torch.nn.Parameter):
            module.weight = torch.nn.Parameter(weight.clone(), requires_grad=False) if weight in seen else weight
            seen.add(weight)
    was_tied = model.config.get_text_config().tie_word_embeddings
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    merged = model.merge_and_unload(safe_merge=True)
    embeddings, head = merged.get_input_embeddings(), merged.get_output_embeddings()
    is_tied = bool(was_tied) and embeddings.weight.equal(head.weight)
    merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = is_tied
    head.weight = embeddings.weight if is_tied else head.weight
    if not (gap := distance(log_probabilities(merged, ids))) < 1e-3:
        raise InputError(f"Merged, {name} would change its log-probabilities by {gap:.3f} nats. Nothing was written.")
    if dtype == "float32":
        return merged, None
    for parameter in merged.parameters():  # rounded, but still computed in float32
        parameter.copy_(parameter.to(getattr(torch, dtype)))
    loss = distance(log_probabilities(merged, ids)) / distance(untrained) if distance(untrained) else None
    return merged.to(getattr(torch, dtype)), loss


def _write_card(saved: SavedModel, folder: Path, dtype: str, note: str) -> None:
    """From the adapter's card. An earlier release left PEFT's blank form in a checkpoint, and its own in the run."""
    readmes = [model_file(saved.name, "README.md"), *[Path(saved.name, "../README.md")] * ("checkpoint-" in saved.name)]
    cards = (ModelCard.load(path) for path in readmes if path and path.is_file())
    model_card = next((each for each in cards if not card.is_blank(each)), None) or card.blank()
    model_card.data["library_name"] = "transformers"
    usage.describe_use(model_card, saved.setup | {"base": None, "quantization": None, "dtype": dtype})
    card.set_section(model_card, "### Export", note)
    card.address(model_card, None, folder.resolve().name)
    run = Path(saved.name) if Path(saved.name).is_dir() else None
    mark = "These scores are the adapter's, from before it was merged into these weights."
    scores.publish(model_card, folder, [score._replace(note=mark) for score in scores.of_folder(run)] if run else [])
