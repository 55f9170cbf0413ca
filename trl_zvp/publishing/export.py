"""`trl-zvp export`: merge an adapter into a model that needs neither PEFT nor this package."""

import logging
import os
from pathlib import Path

import torch
from huggingface_hub import ModelCard
from transformers import BitsAndBytesConfig, PreTrainedModel

from trl_zvp.errors import InputError, require_choice
from trl_zvp.publishing import card, hub, scores, usage
from trl_zvp.publishing.merging import merge, round_weights
from trl_zvp.store.files import CARD
from trl_zvp.store.fingerprint import departure, fingerprint_of
from trl_zvp.store.folders import drafting, owning
from trl_zvp.store.loading import SavedModel, architecture_name
from trl_zvp.store.saved_models import MODEL_FILES, model_file
from trl_zvp.store.setup import Setup, write_setup

logger = logging.getLogger(__name__)

_DTYPES = ("float32", "bfloat16", "float16")


def export_model(
    run: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    base_model: str | os.PathLike[str] | None = None,
) -> Path:
    """Write the adapter in `run`, merged into its base model, to `output_dir`, and return that folder.

    A QLoRA adapter is merged into the 4-bit weights that it was trained on. `dtype` is by default the precision in
    which the base is stored; given one, a full model is exported too. `base_model` says where the base is, if it moved.
    """
    saved, folder = SavedModel(os.fspath(run), None, trust_remote_code, os.fspath(base_model or "")), Path(output_dir)
    if dtype is None:
        if saved.base is None:
            raise InputError(
                f"{saved.name} is a full model, which transformers and vLLM load as it is. For a copy in half "
                "precision, give --dtype bfloat16."
            )
        dtype = _stored_dtype(saved)
    require_choice("dtype", dtype, _DTYPES)
    with owning(folder, [*MODEL_FILES, "README.md", CARD.name, "_command.json"]), drafting(folder) as draft:
        model, (_, tokenizer) = _plain_model(saved, dtype), saved.processing_class()
        is_chat = isinstance(saved.setup.get("task", {}).get("template"), list)
        model.generation_config.eos_token_id = saved.end_tokens(tokenizer, is_chat)
        model.generation_config.pad_token_id = tokenizer.pad_token_id
        model.save_pretrained(draft)
        if hasattr(model.config, "vision_config") and (processor := saved.processor()):
            processor.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        setup = saved.setup.copy()
        setup["quantization"] = setup["base"] = setup["adapter"] = None
        setup["dtype"], setup["architecture"] = dtype, architecture_name(model)
        if saved.setup:
            setup["fingerprint"] = fingerprint_of(model, tokenizer)
            write_setup(draft, setup)
        _write_card(saved, draft, folder.resolve().name, setup, tokenizer.bos_token)
    logger.info("Wrote %s in %s.\n%s", folder, dtype, hub.next_for_model(folder))
    return folder


def _stored_dtype(saved: SavedModel) -> str:
    config = saved.config()
    dtype = str(config.dtype or config.get_text_config().dtype).removeprefix("torch.")
    return dtype if dtype in _DTYPES else "float32"


def _plain_model(saved: SavedModel, dtype: str) -> PreTrainedModel:
    """The base is loaded as in training, or in `dtype` where that loses nothing and saves memory."""
    target, quantization = getattr(torch, dtype), saved.setup.get("quantization")
    loaded = saved.setup.get("dtype", "float32")
    if loaded == "float32" and _stored_dtype(saved) == dtype and not quantization:
        loaded = dtype
    options = {"quantization_config": BitsAndBytesConfig.from_dict(quantization)} if quantization else {}
    dense = torch.float32 if target == torch.float32 else getattr(torch, loaded)
    model = saved.load(dense_dtype=dense, device_map="cpu", dtype=loaded, **options)
    if saved.base is None:
        round_weights(model, target)
        return model
    if model.active_peft_config.is_prompt_learning:
        raise InputError(
            f"{saved.name} holds learned prompt tokens, which can't be merged into weights. Publish it as it is."
        )
    trained = fingerprint_of(model, saved.tokenizer())
    # PEFT has rounded the layers that were trained whole to the precision of the base.
    for name, weight in model.named_parameters():
        if "modules_to_save" in name or "trainable_tokens" in name:
            weight.data = weight.data.float()
    model.load_adapter(saved.adapter_folder, model.active_adapter, torch_device="cpu")
    merged = merge(model, target)
    if how := departure(merged, trained):
        raise InputError(f"Merged, {saved.name} is another model: {how}. Nothing was written.")
    return merged


def _write_card(saved: SavedModel, folder: Path, name: str, setup: Setup, bos_token: str | None) -> None:
    """From the adapter's card. A checkpoint may hold only PEFT's empty form, and then its run has the card."""
    readmes = [model_file(saved.name, "README.md")]
    if "checkpoint-" in saved.name:
        readmes.append(Path(saved.name, "../README.md"))
    cards = (ModelCard.load(path) for path in readmes if path and path.is_file())
    model_card = next((each for each in cards if not card.is_empty_form(each)), None) or card.blank()
    model_card.data["library_name"] = "transformers"
    usage.describe_use(model_card, setup, bos_token)
    note = "These weights are an adapter merged into its base model." if saved.base else ""
    if setup["dtype"] != "float32":
        note += f" They were rounded to {setup['dtype']} stochastically, which keeps small updates."
    card.set_section(model_card, "### Export", note.strip())
    if saved.base:
        vars(model_card.data).update(card.licence_of(saved.base.name, saved.base.revision))
    card.address(model_card, None, name)
    earlier = scores.of_folder(Path(saved.name)) if Path(saved.name).is_dir() else []
    mark = "These scores are the adapter's, from before it was merged into these weights."
    if saved.base is None:
        mark = "These scores are from before the weights were rounded."
    scores.publish(model_card, folder, [score._replace(note=mark) for score in earlier])
