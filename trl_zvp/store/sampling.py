"""The sampling settings that a score depends on."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self


@dataclass(frozen=True)
class Sampling:
    """The defaults are those of the paper's evaluation. Temperature 0 is greedy."""

    num_samples: int = 8
    temperature: float = 1.0
    top_p: float = 0.7
    max_completion_length: int = 4096
    top_k: int = 0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    generation_kwargs: dict[str, Any] | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """From a stored record, or from the `vars` of a trainer's config."""
        samples = settings.get("num_samples") or settings.get("num_generations_eval") or settings["num_generations"]
        return cls(samples, **{f.name: settings[f.name] for f in fields(cls)[1:] if f.name in settings})

    def __str__(self) -> str:
        shown = {"temperature": self.temperature, "top_p": self.top_p}
        for name in ("top_k", "min_p", "repetition_penalty"):
            if getattr(self, name) != getattr(Sampling, name):
                shown[name] = getattr(self, name)
        shown |= self.generation_kwargs or {}
        listed = ", ".join(f"{name} {value}" for name, value in shown.items())
        return f"{self.num_samples} samples a problem, {listed}, at most {self.max_completion_length} tokens"
