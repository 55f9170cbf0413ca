import pytest
import torch

from tests.support import MIXED, RIGHT, WRONG
from trl_zvp import ZVPConfig
from trl_zvp.evaluation.advice import advise
from trl_zvp.method.judge import Judge

RUNNING, AVOID = 'zvp_entropy_peak="running"', "Avoid the default peak"


@pytest.mark.parametrize(
    ("groups", "shortest", "said", "unsaid"),
    [
        ([MIXED] * 4 + [WRONG], 1, ["Few groups tie"], [RUNNING]),
        ([RIGHT] * 3 + [MIXED], 1, ["Most groups are all right", "no difference"], [RUNNING]),
        ([RIGHT, WRONG, WRONG, MIXED], 1, ["train both ways"], [RUNNING]),
        ([WRONG] * 3 + [MIXED], 3, [RUNNING, "zvp_alpha at 0.1"], [AVOID]),
        ([WRONG] * 3 + [MIXED], 2, [RUNNING, AVOID, "6.2% of responses"], []),
        ([[torch.nan] * 4] * 3 + [WRONG], 1, ["returned None"], [RUNNING]),
    ],
)
def test_the_outlook(groups, shortest, said, unsaid):
    rewards = torch.tensor(groups, dtype=torch.float32)
    lengths = torch.full(rewards.shape, 20)
    lengths[0, 0] = shortest
    judge = Judge(["reward"], torch.ones(1), ZVPConfig(use_cpu=True))
    (advice,) = advise(judge(rewards[..., None], lengths, torch.zeros_like(rewards, dtype=torch.bool)))
    assert [text for text in said + unsaid if text in advice] == said
