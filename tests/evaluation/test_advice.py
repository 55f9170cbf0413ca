import pytest
import torch

from tests.support import MIXED, RIGHT, WRONG
from trl_zvp import ZVPConfig
from trl_zvp.evaluation.advice import advise
from trl_zvp.method.classifier import GroupClassifier


def advice(groups, cut_off=False, worked=None, **changes):
    rewards = torch.tensor(groups, dtype=torch.float32)
    args = ZVPConfig(use_cpu=True, max_completion_length=20, **changes)
    classifier = GroupClassifier(["reward"], torch.ones(1), args)
    rollouts = classifier(rewards[..., None], torch.full(rewards.shape, 20), torch.full(rewards.shape, cut_off))
    return advise(rollouts, classifier, args, worked)


@pytest.mark.parametrize(
    ("groups", "options", "said", "command"),
    [
        ([MIXED] * 4 + [WRONG], {}, "Few groups tie", "train"),
        ([RIGHT] * 3 + [MIXED], {}, "Most groups are all right", "train"),
        ([WRONG] * 3 + [MIXED], {"worked": "steps"}, "Many groups tie", "train"),
        ([[torch.nan] * 4] * 3 + [WRONG], {}, "returned None", "probe"),
        ([[0.5] * 4], {}, "zvp_reward_threshold=0.75", "probe"),
        ([WRONG] * 4, {}, "write worked responses", "probe"),
        ([WRONG] * 4, {"cut_off": True}, "length limit", "probe --max_completion_length 40"),
        (
            [WRONG] * 4,
            {"cut_off": True, "worked": "my steps"},
            "first",
            "train --sft_column my steps",
        ),
        ([WRONG] * 4, {"sft_column": "steps"}, "begins with the worked responses", "train"),
    ],
)
def test_one_piece_of_advice_and_one_command(groups, options, said, command):
    text, name, flags = advice(groups, **options)
    assert said in text
    assert " ".join([name, *flags]) == command
