"""Tell whole checkpoints from those that a crash cut short."""

import logging
import re
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from trl_zvp.errors import InputError
from trl_zvp.store.files import read_json

logger = logging.getLogger(__name__)


def checkpoint_fault(folder: Path, processes: int = 1, weights_only: bool = False) -> str | None:
    """What keeps training from resuming at `folder`, or `None` if it is whole."""
    try:
        read_json(folder / "trainer_state.json")  # the Trainer writes it last
    except InputError:
        return "trainer_state.json is missing or cut short"
    needed = {
        "its weights": ["*model*.safetensors", "*model*.bin", "*/adapter_model.*", "pytorch_model*", "global_step*"]
    }
    if not weights_only:
        needed["its optimizer"] = ["optimizer*", "global_step*"]
        needed["its scheduler"] = ["scheduler.pt", "global_step*"]
        # Each process writes its own, possibly after the first has finished.
        saved_by = 1 if (folder / "rng_state.pth").exists() else processes
        needed["a random state"] = ["rng_state*.pth"]
        if 0 < len(list(folder.glob("rng_state*.pth"))) < saved_by:
            return "a process's random state is missing"
    for part, patterns in needed.items():
        if not any(any(folder.glob(pattern)) for pattern in patterns):
            return f"it lacks {part}"
    return next((f"{path.name} is cut short" for path in sorted(folder.rglob("*")) if not _is_whole(path)), None)


def last_whole_checkpoint(run: Path, processes: int = 1, weights_only: bool = False) -> Path | None:
    """The whole checkpoint with the highest step in the folder `run`."""
    numbered = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    for folder in sorted(numbered, key=lambda path: int(path.name.split("-")[1]), reverse=True):
        if (fault := checkpoint_fault(folder, processes, weights_only)) is None:
            return folder
        logger.warning("Passing over %s: %s.", folder, fault)
    return None


def _is_whole(path: Path) -> bool:
    if path.suffix in (".pt", ".pth", ".bin"):
        return zipfile.is_zipfile(path)  # torch.save writes the archive's index last
    if path.suffix == ".safetensors":
        try:
            safe_open(path, "pt")
        except SafetensorError:
            return False
    return True
