"""Tell whether a reward has changed by what it does: a few responses are kept, and graded again on the next call."""

import itertools
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerState

from trl_zvp.errors import InputError
from trl_zvp.method.rollouts import Rollouts
from trl_zvp.store.files import GRADED, Record
from trl_zvp.trainers.hooks.sampling import SamplingHooks

_RESPONSES = 32


def keep_graded(hooks: SamplingHooks, rows: list[Record], rollouts: Rollouts, folder: Path) -> None:
    """Keep responses with as many different rewards as there are. `rows` has the row of each group."""
    if hooks.environment_factories or hooks.rollout_func:  # their rewards depend on more than the response
        return
    alike = defaultdict(list)
    for row, group, rewards in zip(rows, rollouts.episodes, rollouts.rewards.tolist(), strict=True):
        for episode, values in zip(group, rewards, strict=True):
            alike[str(values)].append((row, episode.completion, episode.prompt_ids, episode.token_ids, values))
    *given, rewards = zip(
        *[x for each in itertools.zip_longest(*alike.values()) for x in each if x][:_RESPONSES], strict=True
    )
    state = {name: getattr(hooks.state, name) for name in ("global_step", "max_steps", "epoch")}
    try:
        record = json.loads(json.dumps({"given": given, "state": state, "rewards": rewards}))
        # A reward that is random, or that looks at the whole batch, would seem to have changed every time.
        record["repeatable"] = (~_differences(hooks, record).any(dim=0)).tolist()
    except Exception:  # data that JSON can't hold, or a reward that needs whole groups
        return
    GRADED.write(folder, record)


def require_same_rewards(hooks: SamplingHooks, folder: Path, owner: Path) -> None:
    if GRADED.exists(folder):
        record = GRADED.read(folder)
        changed = _differences(hooks, record) & torch.tensor(record["repeatable"])
        if changed.any() and (changed := changed & _differences(hooks, record)).any():  # a judge may slip once
            names = [name for name, differs in zip(hooks.reward_func_names, changed.any(dim=0), strict=True) if differs]
            raise InputError(
                f"The reward {', '.join(names)} has changed since {owner} was written: it now grades "
                f"{int(changed.any(dim=1).sum())} of {len(changed)} stored responses otherwise. Use another output_dir."
            )


def _differences(hooks: SamplingHooks, record: Any) -> torch.Tensor:
    """`(responses, functions)`. A reward model's values move a little with the padding of their batch."""
    own, hooks.state = hooks.state, TrainerState(**record["state"])
    try:
        now = hooks.grade(*record["given"]).cpu()
    finally:
        hooks.state = own
    slack = torch.tensor([0.1 if isinstance(each, torch.nn.Module) else 1e-6 for each in hooks.reward_funcs])
    before = torch.tensor(record["rewards"])
    return ~((now - before).abs().le(slack) | (now == before) | (now.isnan() & before.isnan()))
