"""RL-ZVP for Hugging Face TRL: swap `GRPOTrainer` for `ZVPTrainer`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Loaded on first use, so that `--help` is quick and a grading worker never loads torch.
_EXPORTS = {
    "advantages": ["zvp_advantages"],
    "arithmetic": ["arithmetic_problems", "last_number_reward"],
    "config": ["DynamicSamplingConfig", "GRESOConfig", "MonitoredGRPOConfig", "ZVPConfig"],
    "callbacks.live": ["LiveCurves"],
    "data": ["load_problems"],
    "errors": ["InputError", "SamplingLimitError", "ZVPWarning"],
    "evaluate": ["evaluate_model"],
    "grading.reward": ["math_reward"],
    "groups": ["GroupKind", "classify_groups", "group_signs"],
    "hub": ["push_run"],
    "probe": ["probe_model"],
    "report.page": ["token_html", "write_report"],
    "trainers.dynamic_sampling": ["DynamicSamplingTrainer"],
    "trainers.greso": ["GRESOTrainer"],
    "trainers.monitored": ["MonitoredGRPOTrainer"],
    "trainers.zvp": ["ZVPTrainer"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULE_OF)

if TYPE_CHECKING:
    from trl_zvp.advantages import zvp_advantages as zvp_advantages
    from trl_zvp.arithmetic import arithmetic_problems as arithmetic_problems
    from trl_zvp.arithmetic import last_number_reward as last_number_reward
    from trl_zvp.callbacks.live import LiveCurves as LiveCurves
    from trl_zvp.config import DynamicSamplingConfig as DynamicSamplingConfig
    from trl_zvp.config import GRESOConfig as GRESOConfig
    from trl_zvp.config import MonitoredGRPOConfig as MonitoredGRPOConfig
    from trl_zvp.config import ZVPConfig as ZVPConfig
    from trl_zvp.data import load_problems as load_problems
    from trl_zvp.errors import InputError as InputError
    from trl_zvp.errors import SamplingLimitError as SamplingLimitError
    from trl_zvp.errors import ZVPWarning as ZVPWarning
    from trl_zvp.evaluate import evaluate_model as evaluate_model
    from trl_zvp.grading.reward import math_reward as math_reward
    from trl_zvp.groups import GroupKind as GroupKind
    from trl_zvp.groups import classify_groups as classify_groups
    from trl_zvp.groups import group_signs as group_signs
    from trl_zvp.hub import push_run as push_run
    from trl_zvp.probe import probe_model as probe_model
    from trl_zvp.report.page import token_html as token_html
    from trl_zvp.report.page import write_report as write_report
    from trl_zvp.trainers.dynamic_sampling import DynamicSamplingTrainer as DynamicSamplingTrainer
    from trl_zvp.trainers.greso import GRESOTrainer as GRESOTrainer
    from trl_zvp.trainers.monitored import MonitoredGRPOTrainer as MonitoredGRPOTrainer
    from trl_zvp.trainers.zvp import ZVPTrainer as ZVPTrainer


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
