"""Each alarm on a run that has its fault, and on runs that don't."""

import warnings

import numpy as np
import pytest
import torch
from trl import GRPOConfig

from tests.reference import reference_change
from tests.support import (
    EOS,
    MIXED,
    RIGHT,
    WRONG,
    Script,
    make_trainer,
    prompts_dataset,
    relative_error,
    step_logs,
    tiny_model,
    weight_change,
    weights,
)
from tests.trainers.test_drop_in import named, zvp_warnings
from trl_zvp import ZVPWarning
from trl_zvp.callbacks.falls import RewardFall
from trl_zvp.method.rollouts import Rollouts

CUT_OFF = {(group, slot) for group in (1, 3) for slot in range(4)}
PAPER = {"zvp_entropy_peak": "response"}
CONTINUOUS = [[0.1, 0.4, 0.2, 0.9]] * 4


def shrinking(first, later):
    """Eight groups of long responses, then twenty-four of responses that end at once."""
    script = Script(first * 2 + later * 6, lengths=(6, 9))
    for group in list(script.groups.values())[8:]:
        for response in group:
            response.tokens = [EOS]
    return script


def improving():
    """Half of the groups are all wrong and cut off throughout, while the others come right."""
    groups = [WRONG, WRONG, MIXED, MIXED] * 3 + [WRONG, WRONG, RIGHT, RIGHT] * 6
    return Script(groups, cut_off={(group, slot) for group in range(36) if group % 4 < 2 for slot in range(4)})


# name: the script, the settings, and each alarm that must fire with a word of its remedy
RUNS = {
    "healthy": (Script(), {}, {}),
    "only zeros": (Script([WRONG] * 4), {}, {"no_reward": "log_completions"}),
    "only None": (Script([[None] * 4] * 4), {}, {"unscored": "gold answers"}),
    "hard but solvable": (Script([WRONG] * 7 + [[0, 0, 0, 1]]), {}, {}),
    "cut off": (Script(cut_off=CUT_OFF), {}, {"cut_off": "max_completion_length"}),
    "a few cut off": (Script(cut_off={(1, 0), (3, 2)}), {}, {}),
    "collapse": (shrinking([WRONG] * 3 + [MIXED], [WRONG] * 4), PAPER, {"collapse": "zvp_entropy_peak='running'"}),
    "short, with the running peak": (shrinking([WRONG] * 3 + [MIXED], [WRONG] * 4), {}, {}),
    "cut off, and improving": (improving(), {}, {}),
    "shorter and better": (shrinking([WRONG] * 3 + [MIXED], [RIGHT, WRONG, MIXED, RIGHT]), PAPER, {}),
    "large alpha": (Script(), {"zvp_alpha": 5.0}, {"shaping_dominates": "zvp_alpha"}),
    "no ties": (Script(CONTINUOUS), {}, {"no_ties": "zvp_shape_one_sided=True"}),
    "several tasks": (Script([MIXED, [None] * 4, RIGHT, WRONG]), {}, {"unscored": "gold answers"}),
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
    trainer = make_trainer(tmp_path, script, max_steps=3, learning_rate=1e-4, **PAPER)
    trainer.train()
    assert trainer.alarms.fired["collapse"] == 1


def test_a_collapse_is_announced_before_the_update_that_would_cause_it_and_the_guard_prevents_that(tmp_path):
    script = Script([WRONG, WRONG, RIGHT, MIXED])
    groups = list(script.groups.values())
    for group in groups[1:]:
        group[0].tokens, group[0].trained = [EOS], [1]
    trainer = make_trainer(tmp_path, script, **PAPER)
    start = weights(trainer.model)
    with warnings.catch_warnings(), pytest.raises(ZVPWarning, match=r"1 of this batch's 4.*zvp_entropy_peak='running'"):
        warnings.simplefilter("error", ZVPWarning)
        trainer.train()
    assert torch.equal(weights(trainer.model), start)

    guarded = make_trainer(tmp_path, script, zvp_collapse_guard=True, **PAPER)
    change = weight_change(guarded)
    for response in groups[1]:
        response.correctness = None  # so that the reference gives it no advantage
    assert relative_error(change, reference_change(tiny_model(), groups, PAPER)) < 1e-3
    assert (guarded.alarms.fired, step_logs(guarded)[0]["groups/frac_guarded"]) == ({}, 0.25)


def advice(tmp_path, script, config_class=None, **changes):
    def run():
        make_trainer(tmp_path, script, config_class=config_class, max_steps=9, learning_rate=1e-4, **changes).train()

    return " ".join(zvp_warnings(run)[1])


@pytest.mark.parametrize(
    ("run", "changes", "unsaid"),
    [
        ("collapse", {"zvp_collapse_guard": True} | PAPER, "guard"),
        ("cut off", {"mask_truncated_completions": True}, "mask_truncated"),
        ("large alpha", {"zvp_alpha": 5.0}, "scale_rewards"),
        ("no ties", {"zvp_shape_one_sided": True}, "one_sided"),
        ("only zeros", {"log_completions": True, "num_completions_to_print": 1}, "log_completions"),
        ("several tasks", {}, "zvp_correctness_reward"),
        ("undecided", {}, "ZVPConfig"),
    ],
)
def test_no_advice_names_what_is_set(tmp_path, run, changes, unsaid):
    said = advice(tmp_path, RUNS[run][0], **changes)
    assert said and unsaid not in said


def test_a_grpo_config_is_told_of_ours_and_a_format_reward_is_not_offered(tmp_path):
    extra = {"reward_funcs": [named("format"), named("xml_count"), named("solves")]}
    said = advice(tmp_path, None, GRPOConfig, extra=extra)
    assert "import ZVPConfig` in place of GRPOConfig, and pass it `zvp_correctness_reward='solves'`" in said


def falls(rates, seed):
    """Whether the alarm fires on batches of four groups of eight, whose problems differ in how hard they are."""
    rng, watcher = np.random.default_rng(seed), RewardFall()
    for rate in rates:
        chances = rng.beta(0.5, 0.5 * (1 - rate) / rate, (4, 1)) if rate else np.zeros((4, 1))
        rewards, unused = torch.tensor(rng.random((4, 8)) < chances).float(), torch.zeros(4, 8)
        if watcher.observe(Rollouts(rewards, *[unused] * 6)):
            return True
    return False


def test_a_fall_in_reward_is_noticed_and_noise_is_not():
    assert sum(falls([0.09] * 20 + [0] * 40, seed) for seed in range(20)) >= 19
    assert all(falls(np.linspace(0.6, 0.05, 150), seed) for seed in range(5))
    assert sum(falls([rate] * 100, seed) for rate in (0.02, 0.09, 0.5) for seed in range(15)) <= 1


def test_a_fall_in_training_or_on_held_out_data_names_the_learning_rate(tmp_path):
    script = Script([RIGHT, MIXED] * 8 + [WRONG] * 32)
    _, messages = zvp_warnings(make_trainer(tmp_path, script, max_steps=12, learning_rate=3e-4).train)
    assert (
        "reward has fallen from 0.75 to 0" in messages[0]
        and "It is 0.0003: restart with learning_rate=0.0001" in messages[0]
    )

    def forgets(row, trainer_state, **_):
        return [float(trainer_state.global_step < 2 and r % 4 > 0) for r in row]

    extra = {"reward_funcs": forgets, "eval_dataset": prompts_dataset(16)}
    trainer = make_trainer(tmp_path, extra=extra, max_steps=3, eval_strategy="steps", eval_steps=1)
    assert "Held-out accuracy has fallen from 75.0% to 0.0%" in zvp_warnings(trainer.train)[1][0]
    assert trainer.alarms.fired["fell"] == 1
