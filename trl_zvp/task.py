"""The task: what a model is asked, what it may use, and what counts as right. Every command works from this value."""

import contextlib
import inspect
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import torch
from trl.trainer.utils import get_callable_name

from trl_zvp.choices import Method
from trl_zvp.data.overlap import data_digest
from trl_zvp.data.templates import Template
from trl_zvp.errors import InputError
from trl_zvp.method.classifier import KNOWN_CORRECTNESS_REWARDS
from trl_zvp.redaction import without_secrets
from trl_zvp.store.files import Record
from trl_zvp.store.record import DATA, MODEL, RunRecord
from trl_zvp.store.setup import Setup
from trl_zvp.user_code import import_function, import_path

# The settings of a trainer's config that belong to the task.
JUDGING = ("reward_weights", "zvp_correctness_reward", "zvp_reward_threshold")
SETTINGS = (*JUDGING, "chat_template_kwargs", "max_tool_calling_iterations")
# The arguments of `evaluate_model` and keys of a recipe that name code, and what messages call that code.
ROLES = {
    "reward_funcs": "reward function",
    "reward_model_name_or_path": "reward model",
    "tools": "tool",
    "environment_factory": "environment",
}
REWARDS = ("reward_funcs", "reward_model_name_or_path")
# A downloaded model's record may name these, and no other code.
_OURS = ("math_reward", "think_answer_reward", "last_number_reward")


class Code(NamedTuple):
    """A reward, a tool or an environment."""

    role: str  # a key of ROLES
    name: str
    key: str | None = None  # among several environments
    path: str | None = None  # where another process finds it
    value: Any = None  # as TRL takes it; `None` until it is imported

    @classmethod
    def of(cls, role: str, given: Any, key: str | None = None) -> Self:
        """From the thing itself, or from its import path. TRL loads a reward model by its name."""
        if role == "reward_model_name_or_path":
            path = os.path.abspath(given) if os.path.isdir(given) else given
            return cls(role, given.rstrip("/").rpartition("/")[2], None, path, given)
        if isinstance(given, torch.nn.Module):  # it may differ from the files that it was loaded from
            return cls(role, cast(Any, given).config.name_or_path.rpartition("/")[2], value=given)
        value = import_function(given, ROLES[role]) if isinstance(given, str) else given
        name = get_callable_name(value)
        if role == "reward_funcs" and inspect.isclass(value):
            raise InputError(f"The reward {name} is a class. Give an instance of it, written as {name}().")
        return cls(role, name, key, given if isinstance(given, str) else import_path(value), value)


def code_of(**given: object) -> list[Code]:
    """For each role one thing, a list of them, or for environments a mapping."""
    code = []
    for role, things in given.items():
        if isinstance(things, Mapping):
            code += [Code.of(role, thing, key) for key, thing in things.items()]
        elif isinstance(things, list | tuple):
            code += [Code.of(role, thing) for thing in things]
        elif things:
            code.append(Code.of(role, things))
    return code


@dataclass(frozen=True)
class Task:
    """Built once from a recipe, from a trainer's arguments or from a run's record."""

    code: list[Code]
    settings: dict[str, Any] = field(default_factory=dict)  # those of SETTINGS
    template: Template | None = None  # `None` where no template gives a script's prompts
    from_recipe: bool = False
    data: str | None = None  # the name of the training data
    is_chat: bool | None = None  # whether its prompts are messages
    columns: list[str] | None = None  # of the training data
    end_tokens: list[int] | None = None
    stop_strings: list[str] | None = None
    rewards_seen: dict[str, list[float]] = field(default_factory=dict)  # `GroupClassifier.seen`
    held_out: dict[str, Any] = field(default_factory=dict)  # as arguments of `evaluate_model`
    lowest_trained_key: str | None = None  # where problems were held out of the training data: those below it
    folder: str = field(default_factory=os.getcwd)  # that paths start from

    def of_role(self, *roles: str) -> list[Code]:
        return [code for code in self.code if code.role in roles]

    @property
    def reward_names(self) -> list[str]:
        """Without those of environments, which TRL adds."""
        return [code.name for code in self.of_role(*REWARDS)]

    @property
    def is_math(self) -> bool:
        """Whether the data needs mathematical gold answers."""
        return any(name in KNOWN_CORRECTNESS_REWARDS for name in self.reward_names)

    @property
    def is_agent(self) -> bool:
        return bool(self.of_role("tools", "environment_factory"))

    def arguments(self) -> dict[str, Any]:
        """The task's part of a trainer's arguments."""
        environments = {code.key: code.value for code in self.of_role("environment_factory")}
        return {
            "reward_funcs": [code.value for code in self.of_role(*REWARDS)],
            "tools": [code.value for code in self.of_role("tools")] or None,
            "environment_factory": environments.get(None, environments or None),
        }

    def _code_record(self) -> RunRecord:
        """It changes when the code does."""
        groups = {"the reward code": ["reward_funcs"], "the tools' code": ["tools", "environment_factory"]}
        return RunRecord.of_code({what: [c.value for c in self.of_role(*roles)] for what, roles in groups.items()})

    def training_record(self, settings: Record, method: Method, data: object, weights: str | None) -> RunRecord:
        """What sets one training apart from another. `weights` tells the starting model from any other."""
        rule = RunRecord.of_code({"the advantage rule's code": [method.rule]})
        return RunRecord(settings, {DATA: data_digest(data), MODEL: weights}) | self._code_record() | rule

    def scoring_record(self) -> RunRecord:
        """All of the task that a score depends on, the prompt aside."""
        paths = [code.path or "" for code in self.of_role("reward_funcs")]
        settings = {name: self.settings.get(name) for name in (*JUDGING, "max_tool_calling_iterations")}
        settings["rewards"] = self.reward_names
        settings["reward_arguments"] = [path[path.index("(") :] for path in paths if path.endswith(")")]
        settings["reward_weights"] = settings["reward_weights"] or [1.0] * len(self.reward_names)
        settings["tools"] = [code.name for code in self.of_role("tools", "environment_factory")] or None
        if not self.is_agent:
            settings["max_tool_calling_iterations"] = None
        return RunRecord(settings) | self._code_record()

    def with_code(self, roles: Iterable[str], code: list[Code]) -> Self:
        """With `code` in place of all that had these roles."""
        return replace(self, code=[own for own in self.code if own.role not in roles] + code)

    def imported(self, run: str) -> Self:
        """With all of its code, or an error that names what the record of `run` can't bring back."""
        if lost := [code for code in self.code if code.value is None and not code.path]:
            raise InputError(
                f"{run} was trained with {', '.join(f'the {ROLES[code.role]} {code.name}' for code in lost)}, which "
                "can't be rebuilt from its folder. Code is imported only for a run that was trained on this machine, "
                "and only from a module, not from a script or notebook, nor with a key among its arguments. Give it "
                f"with {' and '.join(dict.fromkeys(f'--{code.role}' for code in lost))}, or to evaluate_model under "
                "the same name. For plain mathematics, give --reward_funcs math_reward."
            )
        with contextlib.chdir(self.folder if os.path.isdir(self.folder) else "."):
            return replace(self, code=[Code.of(c.role, c.path, c.key) if c.value is None else c for c in self.code])

    def record(self) -> tuple[Record, Record]:
        """What may be published, and what holds on this machine only."""
        public = {f.name: getattr(self, f.name) for f in fields(self)}
        public["code"] = [
            {
                "role": c.role,
                "name": c.name,
                "key": c.key,
                "ours": c.name in _OURS and c.value is import_function(c.name, c.role),
            }
            for c in self.code
        ]
        public["data"] = self.data and (Path(self.data).name if os.path.exists(self.data) else self.data)
        local = {name: public.pop(name) for name in ("held_out", "folder")}
        # A path that holds a secret is of no use without it, so `eval` asks for that code again.
        local["paths"] = [code.path if code.path == without_secrets(code.path) else None for code in self.code]
        public["data"], local["held_out"] = without_secrets(public["data"]), without_secrets(local["held_out"])
        return public, local

    @classmethod
    def from_setup(cls, setup: Setup) -> Self:
        """From `read_setup`. A model that says nothing of its training is taken to be for mathematics."""
        public, local = setup.get("task", {}), setup.get("local", {})
        named = public.get("code") or [{"role": "reward_funcs", "name": "math_reward", "ours": True}]
        code = [
            Code(c["role"], c["name"], c.get("key"), c["name"] if c["ours"] and c["name"] in _OURS else path)
            for c, path in zip(named, local.get("paths") or [None] * len(named), strict=True)
        ]
        own = {"code": code, "held_out": local.get("held_out", {}), "folder": local.get("folder", ".")}
        return cls(**public | own)
