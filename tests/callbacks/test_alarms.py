"""Each alarm on a run that has its fault, and on runs that don't."""

import warnings

import pytest
import torch

from tests.reference import reference_change
from tests.support import (
    EOS,
    MIXED,
    RIGHT,
    WRONG,
    Script,
    make_trainer,
    relative_error,
    step_logs,
    tiny_model,
    weight_change,
    weights,
)
from trl_zvp import ZVPWarning

CUT_OFF = {(group, slot) for group in (1, 3) for slot in range(4)}
CONTINUOUS = [[0.1, 0.4, 0.2, 0.9]] * 4


def shrinking(first, later):
    """Eight groups of long responses, then twenty-four of responses that end at once."""
    script = Script(first * 2 + later * 6, lengths=(6, 9))
    for group in list(script.groups.values())[8:]:
        for response in group:
            response.tokens = [EOS]
    return script


# name: the script, the settings, and each alarm that must fire with a word of its remedy
RUNS = {
    "healthy": (Script(), {}, {}),
    "only zeros": (Script([WRONG] * 4), {}, {"no_reward": "log_completions"}),
    "only None": (Script([[None] * 4] * 4), {}, {"no_reward": "log_completions"}),
    "hard but solvable": (Script([WRONG] * 7 + [[0, 0, 0, 1]]), {}, {}),
    "cut off": (Script(cut_off=CUT_OFF), {}, {"cut_off": "max_completion_length"}),
    "a few cut off": (Script(cut_off={(1, 0), (3, 2)}), {}, {}),
    "collapse": (shrinking([WRONG] * 3 + [MIXED], [WRONG] * 4), {}, {"collapse": "zvp_collapse_guard=True"}),
    "shorter and better": (shrinking([WRONG] * 3 + [MIXED], [RIGHT, WRONG, MIXED, RIGHT]), {}, {}),
    "large alpha": (Script(), {"zvp_alpha": 5.0}, {"shaping_dominates": "zvp_alpha"}),
    "no ties": (Script(CONTINUOUS), {}, {"no_ties": "zvp_shape_one_sided=True"}),
    "several tasks": (Script([MIXED, [None] * 4, RIGHT, WRONG]), {}, {"unscored": "zvp_correctness_reward=["}),
    "infinite": (Script([RIGHT, WRONG, MIXED, [1, 0, 0, -float("inf")]]), {}, {"infinite_reward": "finite"}),
    "undecided": (Script([[0.6] * 4] * 4), {}, {"undecided": "zvp_reward_threshold=0.8"}),
    "no ties, no shaping": (Script(CONTINUOUS), {"zvp_alpha": 0}, {}),
}


@pytest.mark.parametrize("run", RUNS)
def test_alarms(tmp_path, run):
    script, changes, expected = RUNS[run]
    trainer = make_trainer(tmp_path, script, max_steps=9, learning_rate=1e-4, **changes)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    messages = [str(warning.message) for warning in caught if warning.category is ZVPWarning]
    assert list(trainer.alarms.fired) == list(expected)
    assert all(remedy in message for remedy, message in zip(expected.values(), messages, strict=True))


def test_a_sudden_collapse_is_reported_with_the_first_batch_that_shows_it(tmp_path):
    script = Script([WRONG] * 12, lengths=(4, 6))
    for group in list(script.groups.values())[4:]:
        for response in group[1:]:
            response.tokens = [EOS]
        group[0].tokens = [5, 6, EOS]
    trainer = make_trainer(tmp_path, script, max_steps=3, learning_rate=1e-4)
    trainer.train()
    assert trainer.alarms.fired["collapse"] == 1


def test_a_collapse_is_announced_before_the_update_that_would_cause_it_and_the_guard_prevents_that(tmp_path):
    script = Script([WRONG, WRONG, RIGHT, MIXED])
    groups = list(script.groups.values())
    for group in groups[1:]:
        group[0].tokens, group[0].trained = [EOS], [1]
    trainer = make_trainer(tmp_path, script)
    start = weights(trainer.model)
    with warnings.catch_warnings(), pytest.raises(ZVPWarning, match=r"1 of this batch's 4.*zvp_collapse_guard=True"):
        warnings.simplefilter("error", ZVPWarning)
        trainer.train()
    assert torch.equal(weights(trainer.model), start)

    guarded = make_trainer(tmp_path, script, zvp_collapse_guard=True)
    change = weight_change(guarded)
    for response in groups[1]:
        response.correctness = None  # so that the reference gives it no advantage
    assert relative_error(change, reference_change(tiny_model(), groups, {})) < 1e-3
    assert (guarded.alarms.fired, step_logs(guarded)[0]["groups/frac_guarded"]) == ({}, 0.25)
