"""Load tokenizers, models and adapters by name."""

from typing import Any

from peft import PeftModel
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from trl.trainer.utils import create_model_from_path

from trl_zvp.store.saved_models import adapter_base, model_file


def load_tokenizer(model: str, revision: str | None = None, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    """The model's tokenizer, or the base model's for an adapter that was saved without one."""
    if not model_file(model, "tokenizer_config.json", revision) and (base := adapter_base(model, revision)):
        model, revision = base, None
    tokenizer = AutoTokenizer.from_pretrained(
        model, revision=revision, trust_remote_code=trust_remote_code, padding_side="left"
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def load_model(model: str, *, trainable: bool = False, revision: str | None = None, **kwargs: Any) -> Any:
    """A full model, or an adapter on its base model."""
    base = adapter_base(model, revision)
    if base is None:
        return create_model_from_path(model, revision=revision, **kwargs)
    base_model = create_model_from_path(base, **kwargs)
    return PeftModel.from_pretrained(base_model, model, revision=revision, is_trainable=trainable)
