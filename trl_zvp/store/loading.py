"""Load a model, an adapter or a checkpoint as it was trained."""

import contextlib
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from peft import PeftModel, get_peft_model_state_dict
from safetensors import safe_open
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoProcessor,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from trl.trainer.utils import create_model_from_path

from trl_zvp.errors import InputError, warn
from trl_zvp.store.files import Record, read_json
from trl_zvp.store.fingerprint import departure, is_quantised
from trl_zvp.store.saved_models import model_file, require_model, weights_folder
from trl_zvp.store.setup import Setup, read_setup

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
    def setup(self) -> Setup:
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
            raise InputError(
                f"The base model of {self.name} existed only in the memory of its script, which didn't keep it. Build "
                f"it again and save it. {_SAY_WHERE}"
            )
        places = [local.get("base"), name and Path(local.get("folder", "."), name), name]
        if kept := about.get("kept"):
            places = [Path(self.name, kept), Path(self.name, "..", kept), local.get("base")]
        # An adapter without our record doesn't say whether the name is that of a folder.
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
        if Path(self.name).is_dir():
            return str(weights_folder(Path(self.name)))
        return snapshot_download(self.name, revision=self.revision)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """Its own, or the base model's for an adapter that was saved without one."""
        if not self._file("tokenizer_config.json") and self.base:
            return self.base.tokenizer()
        return AutoTokenizer.from_pretrained(self.name, padding_side="left", **self._options)

    def processor(self) -> ProcessorMixin | None:
        """The same for a model that takes images."""
        if self._file("processor_config.json") or self._file("preprocessor_config.json"):
            return AutoProcessor.from_pretrained(self.name, padding_side="left", **self._options)
        return self.base.processor() if self.base else None

    def processing_class(
        self, has_images: bool = False, chat_template: str | None = None
    ) -> tuple[PreTrainedTokenizerBase | ProcessorMixin, PreTrainedTokenizerBase]:
        """What a trainer takes for such data, and the tokenizer in it. `chat_template` replaces the model's own."""
        processor = self.processor() if has_images else self.tokenizer()
        if processor is None:
            raise InputError(
                f"The data has images, and {self.name} reads only text. Use a vision-language model, or remove that "
                "column."
            )
        tokenizer = getattr(processor, "tokenizer", processor)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.chat_template = processor.chat_template = chat_template or processor.chat_template
        return processor, tokenizer

    def config(self) -> PretrainedConfig:
        return self.base.config() if self.base else AutoConfig.from_pretrained(self.name, **self._options)

    def end_tokens(self, tokenizer: PreTrainedTokenizerBase, chat: bool) -> list[int]:
        """Those that training stopped at, or would: the tokenizer's, the model's, and the chat template's."""
        if recorded := self.setup.get("task", {}).get("end_tokens"):
            return recorded
        files = ((self.base or self)._file(name) for name in ("generation_config.json", "config.json"))
        own = next((read_json(file).get("eos_token_id") for file in files if file), None)
        return token_list(tokenizer.eos_token_id, own, end_of_turn_token(tokenizer) if chat else None)

    @cached_property
    def _adapter_shapes(self) -> dict[str, list[int]]:
        if (path := self._file("adapter_model.safetensors")) is None:
            return {}
        with safe_open(path, "pt") as file:
            return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118  # it is no mapping

    def saved_vocabulary(self) -> int | None:
        """The rows of the embeddings that were saved with an adapter, if any were."""
        return next((shape[0] for name, shape in self._adapter_shapes.items() if _EMBEDDINGS.search(name)), None)

    @property
    def fits_only_the_text_model(self) -> bool:
        """Whether this adapter names its layers as in the text part of a larger checkpoint, loaded by itself."""
        is_composite = self.base and hasattr(self.config(), "text_config")
        names = [name for name in self._adapter_shapes if ".layers." in name]
        return bool(is_composite and names and all(name.startswith("base_model.model.model.layers.") for name in names))

    def _architecture(self) -> type | None:
        """The class that an adapter was trained with. `None` stands for the one that the checkpoint's config names."""
        recorded = getattr(transformers, self.setup.get("architecture") or "", None) if self.base else None
        if isinstance(recorded, type) and issubclass(recorded, PreTrainedModel):
            return recorded
        return AutoModelForCausalLM if self.fits_only_the_text_model else None

    def load(
        self, trainable: bool = False, dense_dtype: torch.dtype | None = None, **options: object
    ) -> PreTrainedModel | PeftModel:
        """The model, or the adapter on its base, checked against the fingerprint that training left.

        With `dense_dtype`, the weights are dequantised or widened to it, after they are loaded as `options` say.
        """
        weights = self.base or self
        model = create_model_from_path(weights.name, self._architecture(), **options | weights._options)
        keep_4_bit_layout(model)
        dequantised = dense_dtype is not None and is_quantised(model)
        if dequantised:
            model = model.dequantize(dense_dtype)
        if dense_dtype == torch.float32:
            model = model.float()
        if self.base:
            # Tokens may have been added for the adapter. Its file then holds the embeddings, or only their new rows.
            rows = model.get_input_embeddings().num_embeddings
            if (size := self.saved_vocabulary() or max(len(self.tokenizer()), rows)) != rows:
                model.resize_token_embeddings(size, mean_resizing=False)
            model = self._with_adapter(model, trainable)
        # Other kinds of attention, such as FlashAttention, take only half precision.
        needs_autocast = model.dtype == torch.float32 and model.config._attn_implementation not in ("eager", "sdpa")
        with torch.autocast(model.device.type, torch.bfloat16, enabled=needs_autocast):
            how = departure(model, self.setup.get("fingerprint"), dequantised)
        if how and self.base:
            raise InputError(
                f"On the base model {self.base.name}, the adapter {self.name} is not the model that was trained: "
                f"{how}. It was trained on another base, or on other weights of this one. {_SAY_WHERE}"
            )
        if how:
            warn(f"{self.name} is not the model that its training saved: {how}.")
        return model

    def _with_adapter(self, base: PreTrainedModel, trainable: bool) -> PeftModel:
        assert self.base
        # For embeddings that are trained whole, PEFT saves spare copies, which its own check would take for unused.
        needed = {name for name in self._adapter_shapes if ".modules_to_save." not in name}
        has_spares = len(needed) < len(self._adapter_shapes)
        try:
            check = "warn" if has_spares else "error"
            model = PeftModel.from_pretrained(
                base, self.adapter_folder, is_trainable=trainable, strict_adapter_check=check
            )
            if has_spares and (unused := needed - get_peft_model_state_dict(model, save_embedding_layers=True).keys()):
                raise ValueError(f"it has no layer for {min(unused)}")
        except (RuntimeError, ValueError) as error:  # weights that would go unused, or layers of other sizes
            cause = " ".join(str(error).split())[:200]
            raise InputError(f"{self.name} doesn't fit the base model {self.base.name}: {cause}") from error
        model.active_peft_config.revision = self.base.revision
        return model


def token_list(*settings: int | list[int] | None) -> list[int]:
    """Each token once, from settings such as `eos_token_id`, which hold one token, several or none."""
    lists = (ids if isinstance(ids, list) else [ids] for ids in settings)
    return list(dict.fromkeys(token for ids in lists for token in ids if token is not None))


def end_of_turn_token(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The special token with which the chat template closes a response, if it has one."""
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\N{SECTION SIGN}"}]
    ending = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("\N{SECTION SIGN}")[2]
    ids = tokenizer.encode(ending, add_special_tokens=False)
    return ids[0] if ids and ids[0] in tokenizer.added_tokens_decoder else None


def architecture_name(model: PreTrainedModel) -> str | None:
    """`None` unless transformers has the model's class. FSDP puts its name before that of the class."""
    name = type(model).__name__.removeprefix("FSDP")
    return name if model.config.__module__.startswith("transformers.models.") and hasattr(transformers, name) else None


def keep_4_bit_layout(model: PreTrainedModel) -> None:
    """On a CPU with AVX-512 BF16, bitsandbytes would repack the weights for good at their first use in eval mode.

    Repacked layers pass no gradient back, round differently, and fail on narrow matrices.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
