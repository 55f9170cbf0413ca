import pytest
import torch

from tests.support import MIXED, RIGHT, WRONG
from trl_zvp import ZVPConfig
from trl_zvp.evaluation.advice import advise
from trl_zvp.method.classifier import GroupClassifier


def advice(groups, cut_off=False, worked=None, flags="--config r.yaml", **changes):
    rewards = torch.tensor(groups, dtype=torch.float32)
    args = ZVPConfig(use_cpu=True, max_completion_length=20, **changes)
    classifier = GroupClassifier(["reward"], torch.ones(1), args)
    rollouts = classifier(rewards[..., None], torch.full(rewards.shape, 20), torch.full(rewards.shape, cut_off))
    return advise(rollouts, classifier, args, worked, flags)


@pytest.mark.parametrize(
    ("groups", "options", "said", "command"),
    [
        ([MIXED] * 4 + [WRONG], {}, "Few groups tie", "train --config r.yaml"),
        ([RIGHT] * 3 + [MIXED], {}, "Most groups are all right", "train --config r.yaml"),
        ([WRONG] * 3 + [MIXED], {"worked": "steps"}, "Many groups tie", "train --config r.yaml"),
        ([[torch.nan] * 4] * 3 + [WRONG], {}, "returned None", "probe --config r.yaml"),
        ([[0.5] * 4], {}, "zvp_reward_threshold=0.75", "probe --config r.yaml"),
        ([WRONG] * 4, {}, "write worked responses", "probe --config r.yaml"),
        ([WRONG] * 4, {"cut_off": True}, "length limit", "probe --config r.yaml --max_completion_length 40"),
        (
            [WRONG] * 4,
            {"cut_off": True, "worked": "my steps"},
            "first",
            "train --config r.yaml --sft_column 'my steps'",
        ),
        ([WRONG] * 4, {"sft_column": "steps"}, "begins with the worked responses", "train --config r.yaml"),
    ],
)
def test_one_piece_of_advice_and_one_command(groups, options, said, command):
    text, next_command = advice(groups, **options)
    assert said in text
    assert next_command == f"Next: trl-zvp {command}"


def test_a_script_is_given_no_command():
    assert len(advice([MIXED], flags=None)) == 1
