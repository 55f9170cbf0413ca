"""`trl-zvp export`: merge an adapter into a model that needs neither PEFT nor this package."""

import os
from pathlib import Path

import torch
from huggingface_hub import ModelCard
from transformers import BitsAndBytesConfig
from trl.trainer.utils import create_model_from_path

from trl_zvp.errors import InputError, require_choice
from trl_zvp.publishing import card
from trl_zvp.store.loading import load_tokenizer, with_adapter
from trl_zvp.store.saved_models import adapter_base, model_file, require_model, weight_files
from trl_zvp.store.setup import read_setup, write_setup
from trl_zvp.store.writing import naming_a_full_disk, sole_writer


def export_model(
    run: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    dtype: str = "float32",
    trust_remote_code: bool = False,
) -> Path:
    """Write the adapter in `run`, merged into its base model, to `output_dir`, and return that folder.

    A QLoRA adapter is merged into the 4-bit weights that it was trained on, written out in `dtype`. In a half
    precision, the smallest of the adapter's changes round away.
    """
    adapter, folder = os.fspath(run), Path(output_dir)
    require_choice("dtype", dtype, ("float32", "bfloat16", "float16"))
    require_model(adapter)
    if (base_name := adapter_base(adapter)) is None:
        raise InputError(f"{adapter} is a full model, which transformers and vLLM load as it is.")
    if weight_files(folder):
        raise InputError(f"{folder} already holds a model. Use another output_dir.")
    setup, options = read_setup(adapter), {}
    if setup.get("quantization"):
        options["quantization_config"] = BitsAndBytesConfig.from_dict(setup["quantization"])
    with sole_writer(folder, "export"), naming_a_full_disk(str(folder)), torch.no_grad():
        base = create_model_from_path(base_name, device_map="cpu", trust_remote_code=trust_remote_code, **options)
        base = base.dequantize(torch.float32) if options else base
        model = with_adapter(base.float(), adapter, None, False, trust_remote_code).eval()
        if model.active_peft_config.is_prompt_learning:
            raise InputError(f"{adapter} holds learned prompt tokens, which can't be merged into weights.")
        tokenizer = load_tokenizer(adapter, None, trust_remote_code)
        ids = tokenizer("What is 17 times 3? Let me think.", return_tensors="pt")["input_ids"]
        expected = model(ids).logits.softmax(dim=-1)
        merged = model.merge_and_unload(safe_merge=True)
        if merged.get_input_embeddings().weight.data_ptr() != merged.get_output_embeddings().weight.data_ptr():
            merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = False
        gap = float((merged(ids).logits.softmax(dim=-1) - expected).abs().max())
        if not gap < 1e-3:
            raise InputError(f"Merged, {adapter} would change a token's probability by {gap:.1%}. Nothing was written.")
        merged.to(getattr(torch, dtype)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    _copy_records(adapter, folder)
    if setup:
        write_setup(folder, setup | {"quantization": None})
    return folder


def _copy_records(adapter: str, folder: Path) -> None:
    readme = model_file(adapter, "README.md")
    model_card = ModelCard.load(readme) if readme else ModelCard("---\ntags: []\n---\n# Model Card for model\n\n")
    model_card.data["library_name"] = "transformers"
    card.set_scores(model_card, {})  # they were measured on other files
    card.address(model_card, None, folder.resolve().name)
    model_card.save(folder / "README.md")
