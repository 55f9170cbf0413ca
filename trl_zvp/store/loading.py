"""Load a model, an adapter or a checkpoint as it was trained."""

import contextlib
import re
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from peft import PeftModel
from safetensors import safe_open
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, PreTrainedTokenizerBase, ProcessorMixin
from trl.trainer.utils import create_model_from_path

from trl_zvp.errors import InputError, ZVPWarning
from trl_zvp.store.files import Record, read_json
from trl_zvp.store.fingerprint import departure
from trl_zvp.store.saved_models import KEPT_BASE, model_file, require_model, weights_folder
from trl_zvp.store.setup import read_setup

_EMBEDDINGS = re.compile(r"\.(embed_tokens|wte|embed_in|word_embeddings|lm_head)(\.base_layer)?\.weight$")
_SAY_WHERE = "Say where it is with --base_model, or with base_model= in Python."


@dataclass(frozen=True)
class SavedModel:
    """A folder or a Hub id. `base_model` replaces the base that an adapter names."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    base_model: str | None = None

    def __post_init__(self) -> None:
        require_model(self.name, self.revision)
        if self.base_model and not self._file("adapter_config.json"):
            raise InputError(f"{self.name} is a full model, so it takes no base_model.")

    def _file(self, name: str) -> Path | None:
        return model_file(self.name, name, self.revision)

    @cached_property
    def setup(self) -> Record:
        return read_setup(self.name, self.revision)

    @cached_property
    def base(self) -> "SavedModel | None":
        """The model that an adapter was trained on, or `None` if this is no adapter."""
        if (config := self._file("adapter_config.json")) is None:
            return None
        adapter, about, local = read_json(config), self.setup.get("base") or {}, self.setup.get("local", {})
        name = adapter["base_model_name_or_path"]
        if self.base_model:
            return SavedModel(self.base_model, None, self.trust_remote_code)
        if about.get("in_memory") and not about["kept"]:
            raise InputError(f"The base model of {self.name} existed only in the memory of its script. {_SAY_WHERE}")
        places = [local.get("base"), name and Path(local.get("folder", "."), name), name]
        if about.get("kept"):
            places = [Path(self.name, KEPT_BASE), Path(self.name, "..", KEPT_BASE), local.get("base")]
        # A record from an earlier release doesn't say whether the name is that of a folder.
        for place in places if about.get("is_local", True) else ():
            if place and Path(place, "config.json").is_file():
                return SavedModel(str(place), None, self.trust_remote_code)
        if name and not about.get("is_local"):
            with contextlib.suppress(InputError):
                return SavedModel(name, adapter.get("revision") or about.get("revision"), self.trust_remote_code)
        raise InputError(f"Can't find {name or 'the folder'}, the base model of the adapter {self.name}. {_SAY_WHERE}")

    @property
    def _options(self) -> Record:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    @property
    def adapter_folder(self) -> str:
        is_local = Path(self.name).is_dir()
        return (
            str(weights_folder(Path(self.name))) if is_local else snapshot_download(self.name, revision=self.revision)
        )

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """Its own, or the base model's for an adapter that was saved without one."""
        if not self._file("tokenizer_config.json") and self.base:
            return self.base.tokenizer()
        tokenizer = AutoTokenizer.from_pretrained(self.name, padding_side="left", **self._options)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    def processor(self) -> ProcessorMixin:
        """For data with images. Its own, or the base model's for an adapter that was saved without one."""
        if not (self._file("processor_config.json") or self._file("preprocessor_config.json")):
            if self.base:
                return self.base.processor()
            raise InputError(
                f"The data has images, and {self.name} reads only text. Use a vision-language model, or remove that "
                "column."
            )
        processor = AutoProcessor.from_pretrained(self.name, padding_side="left", **self._options)
        processor.tokenizer.pad_token = processor.tokenizer.pad_token or processor.tokenizer.eos_token
        return processor

    def config(self) -> Any:
        return self.base.config() if self.base else AutoConfig.from_pretrained(self.name, **self._options)

    def end_tokens(self, tokenizer: Any, chat: bool) -> list[int]:
        """Those that training stopped at, or would: the tokenizer's, the model's, and the chat template's."""
        if recorded := self.setup.get("task", {}).get("end_tokens"):
            return recorded
        files = ((self.base or self)._file(name) for name in ("generation_config.json", "config.json"))
        own = next((read_json(file).get("eos_token_id") for file in files if file), None)
        ids = [tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])]
        if chat:
            turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\N{SECTION SIGN}"}]
            ending = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("\N{SECTION SIGN}")[2]
            ids += set(tokenizer.encode(ending, add_special_tokens=False)[:1]) & tokenizer.added_tokens_decoder.keys()
        return list(dict.fromkeys(token for token in ids if token is not None))

    def saved_vocabulary(self) -> int | None:
        """The rows of the embeddings that were saved with an adapter, if any were."""
        if (path := self._file("adapter_model.safetensors")) is None:
            return None
        with safe_open(path, "pt") as file:
            return next((file.get_slice(name).get_shape()[0] for name in filter(_EMBEDDINGS.search, file.keys())), None)

    def load(self, trainable: bool = False, in_float32: bool = False, **options: Any) -> Any:
        """The model, or the adapter on its base, checked against the fingerprint that training left.

        `in_float32` widens the weights after they are loaded, and quantised, as `options` say.
        """
        weights = self.base or self
        model = create_model_from_path(weights.name, **options | weights._options)
        keep_4_bit_layout(model)
        dequantised = in_float32 and getattr(model, "quantization_method", None) is not None
        if in_float32:
            model = (model.dequantize(torch.float32) if dequantised else model).float()
        if self.base:
            # Tokens may have been added for the adapter. Its file then holds the embeddings, or only their new rows.
            rows = model.get_input_embeddings().num_embeddings
            if (size := self.saved_vocabulary() or max(len(self.tokenizer()), rows)) != rows:
                model.resize_token_embeddings(size, mean_resizing=False)
            model = self._with_adapter(model, trainable)
        if how := departure(model, self.setup.get("behaviour"), dequantised):
            if self.base:
                raise InputError(
                    f"On the base model {self.base.name}, the adapter {self.name} is not the model that was trained: "
                    f"{how}. It was trained on another base, or on other weights of this one. {_SAY_WHERE}"
                )
            warnings.warn(f"{self.name} is not the model that its training saved: {how}.", ZVPWarning, stacklevel=2)
        return model

    def _with_adapter(self, base: Any, trainable: bool) -> Any:
        assert self.base
        try:
            model = PeftModel.from_pretrained(base, self.adapter_folder, is_trainable=trainable)
        except (RuntimeError, ValueError) as error:  # layers of other names or sizes
            cause = " ".join(str(error).split())[:200]
            raise InputError(f"{self.name} doesn't fit the base model {self.base.name}: {cause}") from error
        model.active_peft_config.revision = self.base.revision
        return model


def keep_4_bit_layout(model: Any) -> None:
    """On a CPU with AVX-512 BF16, bitsandbytes would repack the weights for good at their first use in eval mode.

    Repacked layers pass no gradient back, round differently, and fail on narrow matrices.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
