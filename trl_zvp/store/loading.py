"""Load tokenizers, models and adapters by name."""

import re
from typing import Any

from peft import PeftModel
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase
from trl.trainer.utils import create_model_from_path

from trl_zvp.store.files import read_json
from trl_zvp.store.saved_models import adapter_base, model_file

_EMBEDDINGS = re.compile(r"\.(embed_tokens|wte|embed_in|word_embeddings|lm_head)(\.base_layer)?\.weight$")


def load_tokenizer(model: str, revision: str | None = None, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    """The model's tokenizer, or the base model's for an adapter that was saved without one."""
    if not model_file(model, "tokenizer_config.json", revision) and (base := adapter_base(model, revision)):
        model, revision = base, None
    tokenizer = AutoTokenizer.from_pretrained(
        model, revision=revision, trust_remote_code=trust_remote_code, padding_side="left"
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def load_config(model: str, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """The model's config, or for an adapter the base model's."""
    base = adapter_base(model, revision)
    return AutoConfig.from_pretrained(
        base or model, revision=None if base else revision, trust_remote_code=trust_remote_code
    )


def load_model(model: str, *, trainable: bool = False, revision: str | None = None, **kwargs: Any) -> Any:
    """A full model, or an adapter on its base model."""
    base = adapter_base(model, revision)
    if base is None:
        return create_model_from_path(model, revision=revision, **kwargs)
    base_model = create_model_from_path(base, **kwargs)
    return with_adapter(base_model, model, revision, trainable, kwargs.get("trust_remote_code", False))


def end_tokens(model: str, revision: str | None, tokenizer: Any, chat: bool) -> list[int]:
    """Those that training would stop at: the tokenizer's, the model's, and the chat template's end of turn."""
    base = adapter_base(model, revision)
    files = (
        model_file(base or model, f"{kind}config.json", None if base else revision) for kind in ("generation_", "")
    )
    own = next((read_json(file).get("eos_token_id") for file in files if file), None)
    ids = [tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])]
    if chat:
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\N{SECTION SIGN}"}]
        ending = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("\N{SECTION SIGN}")[2]
        ids += set(tokenizer.encode(ending, add_special_tokens=False)[:1]) & tokenizer.added_tokens_decoder.keys()
    return list(dict.fromkeys(token for token in ids if token is not None))


def keep_4_bit_layout(model: Any) -> None:
    """On a CPU with AVX-512 BF16, bitsandbytes would repack the weights for good at their first use in eval mode.

    Repacked layers pass no gradient back, round differently, and fail on narrow matrices.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def with_adapter(base: Any, adapter: str, revision: str | None, trainable: bool, trust_remote_code: bool) -> Any:
    """Tokens may have been added for the adapter. Its file then holds the embeddings, or only their new rows."""
    size = saved_vocabulary(adapter, revision) or max(
        len(load_tokenizer(adapter, revision, trust_remote_code)), base.get_input_embeddings().num_embeddings
    )
    if size != base.get_input_embeddings().num_embeddings:
        base.resize_token_embeddings(size, mean_resizing=False)
    return PeftModel.from_pretrained(base, adapter, revision=revision, is_trainable=trainable)


def saved_vocabulary(adapter: str, revision: str | None = None) -> int | None:
    """The rows of the embeddings that were saved with an adapter, if any were."""
    if (path := model_file(adapter, "adapter_model.safetensors", revision)) is None:
        return None
    with safe_open(path, "pt") as file:
        names = filter(_EMBEDDINGS.search, file.keys())
        return next((file.get_slice(name).get_shape()[0] for name in names), None)
