"""The one record of a run. A training, an evaluation, a comparison and a tuning each go on only under their own."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from trl_zvp.redaction import without_secrets
from trl_zvp.source_digest import source_digest
from trl_zvp.store import upgrades
from trl_zvp.store.files import COMMAND, RUN

DATA, MODEL = "the data", "the starting model"
# A file or folder may move, as long as its content stays.
_PLACES = {"dataset_name": DATA, "model_name_or_path": MODEL, "model": MODEL}


@dataclass(frozen=True)
class RunRecord:
    """What decides a run's result, as plain data without secrets. Only what two records both have is compared.

    Attributes:
        settings: By the names that the user gives them.
        inputs: Digests of the data and the weights, by what a message calls them, such as "the data".
        code: Digests of the user's code, such as "the reward code".
        released_code: The same, as earlier releases computed them.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    code: dict[str, list[str]] = field(default_factory=dict)
    released_code: dict[str, list[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        plain = json.loads(json.dumps(self.settings, default=lambda value: getattr(value, "__name__", str(value))))
        object.__setattr__(self, "settings", without_secrets(plain))

    @classmethod
    def of_code(cls, groups: Mapping[str, Sequence[object]]) -> Self:
        """For functions, classes or callable objects. A library's own have no digest."""
        return cls(
            code={what: list(filter(None, map(source_digest, group))) for what, group in groups.items()},
            released_code={
                what: list(filter(None, map(upgrades.code_digest, group))) for what, group in groups.items()
            },
        )

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """From a file's content that holds `as_json()`, or what an earlier release stored in its place."""
        stored = upgrades.record(stored)
        return cls(stored["settings"], stored["inputs"], stored["code"], stored.get("released_code", {}))

    def as_json(self) -> dict[str, Any]:
        stored = {"settings": self.settings, "inputs": self.inputs, "code": self.code}
        if released := {what: digests for what, digests in self.released_code.items() if what not in self.code}:
            stored["released_code"] = released
        return stored

    def __or__(self, other: Self) -> Self:
        return type(self)(**{part: values | getattr(other, part) for part, values in vars(self).items()})

    def without(self, *names: str) -> Self:
        return replace(self, settings={name: value for name, value in self.settings.items() if name not in names})

    def differences(self, now: Self) -> dict[str, str]:
        """For each setting, input or piece of code that is otherwise in `now`, a phrase that says how."""
        moved = [name for name, what in _PLACES.items() if self.inputs.get(what) == (now.inputs.get(what) or "?")]
        found = {
            name: f"{name} was {self.settings[name]!r:.80}, is now {now.settings[name]!r:.80}"
            for name in changed(self.settings, now.settings)
            if name not in moved
        }
        released = [what for what in changed(self.released_code, now.released_code) if what not in self.code]
        for what in [*changed(self.inputs, now.inputs), *changed(self.code, now.code), *released]:
            found[what] = f"{what} has changed"
        return found


def changed(stored: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    """The names that both have, with different values."""
    names = [name for name in stored if name in now and stored[name] != now[name]]
    if {stored.get("model_revision"), now.get("model_revision")} <= {None, "main"}:  # TRL's default, by version
        return [name for name in names if name != "model_revision"]
    return names


def command_record(run: Path) -> RunRecord | None:
    """The record of the recipe that `trl-zvp train` ran in this folder."""
    if not COMMAND.exists(run):
        return None
    return RunRecord.from_json(upgrades.with_pickled_settings(COMMAND.read(run), run))


def trainer_record(run: Path) -> RunRecord | None:
    """The record that the trainer left in this folder, whether a script or a command built it."""
    stored = RUN.get(run)
    if "record" in stored:
        return RunRecord.from_json(stored["record"])
    return command_record(run) or (RunRecord.from_json(stored["settings"]) if stored else None)
