"""GRESO's rules and the prompt stream, against values worked out on paper."""

import json
from types import SimpleNamespace

import pytest
import torch

from trl_zvp import GRESOConfig, InputError
from trl_zvp.method.groups import GroupKind
from trl_zvp.sampling.prompts.greso import Skipping
from trl_zvp.sampling.prompts.in_turn import InTurn

R, W, M, U = GroupKind.ALL_RIGHT, GroupKind.ALL_WRONG, GroupKind.MIXED, GroupKind.UNSCORED
SHUFFLED = SimpleNamespace(seed=1, shuffle_dataset=True)


def skipping(**changes):
    return Skipping(range(5), GRESOConfig(use_cpu=True, **changes))


@pytest.mark.parametrize(
    ("history", "probability"),
    [
        ([], 0.0),
        ([R], 0.5),
        ([R, R, R], 0.875),
        ([W, W], 0.36),
        ([R] * 7, 0.99),
        ([R, R, M], 0.0),
        ([R, R, W], 0.2),
        ([W, U, W], 0.36),
    ],
)
def test_skip_probability(history, probability):
    skipper = skipping(greso_p_hard=0.8)
    skipper.note_round([3] * len(history), SimpleNamespace(kinds=torch.tensor(history)))
    assert skipper.skip_probability(3) == pytest.approx(probability)
    while skipper.epoch < 2000:
        skipper.next_row()
    assert skipper.skipped / 2000 == pytest.approx(probability, abs=0.03)
    assert skipper.skip_probability(4) == 0


@pytest.mark.parametrize(
    ("start", "shares", "expected"),
    [
        ((0.5, 0.5), (0.2, 0.1), (0.49, 0.51)),
        ((0.5, 0.5), (0.0, 0.5), (0.51, 0.49)),
        ((0.5, 0.5), (1 / 12, 1 / 6), (0.5, 0.5)),
        ((0.05, 0.95), (1.0, 0.0), (0.05, 0.95)),
    ],
)
def test_adaptation(start, shares, expected):
    skipper, batch = skipping(greso_p_easy=start[0], greso_p_hard=start[1]), SimpleNamespace(share=shares.__getitem__)
    for _ in range(6):  # only the last row is past the first epoch
        skipper.next_row()
        skipper.note_batch(batch)
    assert (skipper.p_easy, skipper.p_hard) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("missing", "tied", "expected"), [(512, 0.0, 512), (100, 0.5, 250), (40, 0.8, 250), (8, 0.2, 64), (1, 1.0, 512)]
)
def test_round_size(missing, tied, expected):
    assert skipping().round_size(missing, 512, tied) == expected


def test_the_stream_covers_each_epoch_and_resumes():
    stream, resumed = InTurn(range(7), SHUFFLED), InTurn(range(7), SHUFFLED)
    rows = [stream.next_row()[0] for _ in range(17)]
    assert sorted(rows[:7]) == sorted(rows[7:14]) == list(range(7))
    assert rows[:7] != rows[7:14]
    resumed.load_state_dict(json.loads(json.dumps(stream.state_dict())))
    assert all(resumed.next_row() == stream.next_row() for _ in range(20))
    with pytest.raises(InputError, match=r"7 prompts.*has 8"):
        InTurn(range(8), SHUFFLED).load_state_dict(stream.state_dict())
