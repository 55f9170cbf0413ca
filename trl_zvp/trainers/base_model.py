"""An adapter is saved without its base model, so that base must be one that can be loaded again."""

import contextlib
import itertools
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from unittest.mock import patch

import torch
from peft import PeftModel
from peft.utils.save_and_load import get_base_model_state_dict
from safetensors import safe_open
from transformers import PretrainedConfig

from trl_zvp.errors import InputError
from trl_zvp.publishing.card import hub_id
from trl_zvp.store.files import read_json
from trl_zvp.store.folders import drafting
from trl_zvp.store.saved_models import model_file
from trl_zvp.store.setup import BaseRecord

_ROWS = 8  # of each weight. Training and merging change all rows, so a few are enough to compare


@dataclass(frozen=True)
class AdapterBase:
    """`name` is a Hub id or an absolute path. `in_memory` says that its files hold other weights, or don't exist."""

    name: str
    revision: str | None
    in_memory: bool
    rows: int | None = None  # of the embeddings in its files

    @classmethod
    def of(cls, model: PeftModel, revision: str | None) -> Self:
        """For a PEFT model. A branch is pinned to its commit, since it may move."""
        adapter, name = model.active_peft_config, model.get_base_model().config.name_or_path
        config = None
        with contextlib.suppress(InputError):
            config = model_file(name, "config.json", revision) if name else None
        if config is None:
            return cls(name, None, True)
        revision = config.parent.name if config.parent.parent.name == "snapshots" else None
        # These move a part of the base's weights into the adapter, and do so again when it is loaded.
        is_split = re.match("pissa|olora|corda|loftq", str(getattr(adapter, "init_lora_weights", "")))
        name = (revision and hub_id(name)) or os.path.abspath(name)
        rows = read_json(config).get("text_config", read_json(config)).get("vocab_size")
        return cls(name, revision, not is_split and _differs(model, config.parent), rows)

    def record(self, model: PeftModel) -> BaseRecord:
        rows = model.config.get_text_config().vocab_size
        resized_to = None if self.rows in (None, rows) else rows
        return BaseRecord(is_local=os.path.isabs(self.name), in_memory=self.in_memory, kept=None, resized_to=resized_to)

    def pin(self, model: PeftModel, keep_in: Path | None) -> tuple[BaseRecord, str]:
        """Name the base in the adapter's config, and give its record and place. One in memory is saved in `keep_in`."""
        adapter, record = model.active_peft_config, self.record(model)
        if keep_in and self.in_memory:
            place = _keep(model, keep_in.absolute())
            adapter.base_model_name_or_path, adapter.revision = str(place), None
            record["is_local"], record["kept"] = True, place.name
            return record, str(place)
        adapter.base_model_name_or_path = self.name if self.revision else model.get_base_model().config.name_or_path
        adapter.revision = self.revision
        return record, self.name


def _keep(model: PeftModel, run: Path) -> Path:
    """Save the base once. A folder that holds anything else, such as the user's own model, is passed over."""
    for number in itertools.count(1):
        place = run / ("base" if number == 1 else f"base-{number}")
        if (place / "config.json").is_file() and any(place.glob("*.safetensors")) and not _differs(model, place):
            break
        if not place.exists():
            base, weights = model.get_base_model(), get_base_model_state_dict(model)
            # A quantised model ignores a state_dict that is passed in.
            with drafting(run) as draft, patch.object(base, "state_dict", return_value=weights):
                base.save_pretrained(draft / place.name)
            break
    return place


def _differs(model: PeftModel, folder: Path) -> bool:
    """Compares the weights that have the same name in the model and in its files, without loading those whole."""
    base, weights = model.get_base_model(), get_base_model_state_dict(model)
    index = folder / "model.safetensors.index.json"
    files = set(read_json(index)["weight_map"].values()) if index.is_file() else {"model.safetensors"}
    for path in filter(Path.is_file, (folder / name for name in sorted(files))):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118  # it is no mapping
                names = name, f"{base.base_model_prefix}.{name}", name.replace("language_model.", "")
                ours, stored = next((weights[each] for each in names if each in weights), None), file.get_slice(name)
                if type(ours) is not torch.Tensor or not ours.numel() or ours.is_meta:  # or one process's shard
                    continue
                if stored.get_shape() and not _is_copy(ours, stored[:_ROWS], base.config):
                    return True
    return False


def _is_copy(ours: torch.Tensor, rows: torch.Tensor, config: PretrainedConfig) -> bool:
    """Whether `ours` begins with `rows`, as loading them in some precision would give them."""
    if not rows.is_floating_point() or rows.dtype.itemsize == 1 or ours.dtype == torch.int8:
        return True
    casts = [rows.to(ours.device, dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
    if ours.shape[1:] == rows.shape[1:] and ours.is_floating_point():
        return any(cast.to(ours.dtype)[: len(ours)].equal(ours[:_ROWS]) for cast in casts)
    if kind := getattr(getattr(config, "quantization_config", None), "bnb_4bit_quant_type", None):
        from bitsandbytes.functional import quantize_4bit

        blocks = (cast.flatten()[: cast.numel() // 128 * 128] for cast in casts)
        codes = (quantize_4bit(block, quant_type=kind)[0].flatten() for block in blocks)
        return any(each.equal(ours.flatten().view(torch.uint8)[: len(each)]) for each in codes)
    return True
