"""RL-ZVP for Hugging Face TRL: swap `GRPOTrainer` for `ZVPTrainer`."""

import lazy_loader

__version__ = "0.1.0"

# The exports of __init__.pyi load on first use, so that `--help` is quick and a grading worker never loads torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
