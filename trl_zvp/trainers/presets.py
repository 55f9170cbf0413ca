"""The named trainers. Each takes `GRPOTrainer`'s arguments, and a `GRPOConfig` or `None` gives its defaults."""

from trl_zvp.config import DynamicSamplingConfig, GRESOConfig, ZVPConfig
from trl_zvp.trainers.composed import ComposedTrainer


class MonitoredGRPOTrainer(ComposedTrainer):
    """Trains as `GRPOTrainer` does, and logs what `ZVPTrainer` logs."""


class ZVPTrainer(MonitoredGRPOTrainer):
    """A drop-in for `GRPOTrainer` that also learns from groups that are all right or all wrong."""

    method, config_class = "zvp", ZVPConfig


class DynamicSamplingTrainer(MonitoredGRPOTrainer):
    """Drops tied groups, and samples more prompts in their place. An epoch is GRPO's number of updates."""

    method, config_class = "ds", DynamicSamplingConfig


class GRESOTrainer(DynamicSamplingTrainer):
    """Trains on mixed groups only, and learns which prompts not to try."""

    method, config_class = "greso", GRESOConfig
