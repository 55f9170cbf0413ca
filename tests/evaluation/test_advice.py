import pytest
import torch

from tests.support import MIXED, RIGHT, WRONG
from trl_zvp import ZVPConfig
from trl_zvp.evaluation.advice import advise
from trl_zvp.method.classifier import GroupClassifier

GUARD, NEEDED = "zvp_collapse_guard=True", "You need the guard"


@pytest.mark.parametrize(
    ("groups", "shortest", "said", "unsaid"),
    [
        ([MIXED] * 4 + [WRONG], 1, ["Few groups tie"], [GUARD]),
        ([RIGHT] * 3 + [MIXED], 1, ["Most groups are all right", "no difference"], [GUARD]),
        ([RIGHT, WRONG, WRONG, MIXED], 1, ["train both ways"], [GUARD]),
        ([WRONG] * 3 + [MIXED], 3, [GUARD, "trl-zvp compare"], [NEEDED]),
        ([WRONG] * 3 + [MIXED], 2, [GUARD, NEEDED, "6.2% of responses"], []),
        ([[torch.nan] * 4] * 3 + [WRONG], 1, ["returned None"], [GUARD]),
    ],
)
def test_the_outlook(groups, shortest, said, unsaid):
    rewards = torch.tensor(groups, dtype=torch.float32)
    lengths = torch.full(rewards.shape, 20)
    lengths[0, 0] = shortest
    classifier = GroupClassifier(["reward"], torch.ones(1), args := ZVPConfig(use_cpu=True))
    (advice,) = advise(classifier(rewards[..., None], lengths, torch.zeros_like(rewards, dtype=torch.bool)), args)
    assert [text for text in said + unsaid if text in advice] == said
    args.zvp_collapse_guard = True
    assert "guard" not in advise(classifier(rewards[..., None], lengths, torch.zeros_like(lengths).bool()), args)[0]
