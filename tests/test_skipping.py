"""GRESO's rules and the prompt stream, against values worked out on paper."""

import itertools
import json

import pytest

from trl_zvp import GroupKind, InputError
from trl_zvp.prompt_stream import PromptStream
from trl_zvp.skipping import PromptSkipper, round_size

R, W, M, U = GroupKind.ALL_RIGHT, GroupKind.ALL_WRONG, GroupKind.MIXED, GroupKind.UNSCORED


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
    skipper = PromptSkipper(p_easy=0.5, p_hard=0.8)
    for kind in history:
        skipper.record(3, kind)
    assert skipper.skip_probability(3) == pytest.approx(probability)
    assert sum(skipper.skips(3, epoch) for epoch in range(2000)) / 2000 == pytest.approx(probability, abs=0.03)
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
    skipper = PromptSkipper(*start)
    skipper.adapt(*shares)
    assert (skipper.p_easy, skipper.p_hard) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("missing", "tied", "expected"), [(512, 0.0, 512), (100, 0.5, 250), (40, 0.8, 250), (8, 0.2, 64), (1, 1.0, 512)]
)
def test_round_size(missing, tied, expected):
    assert round_size(missing, tied, batch=512, floor=64) == expected


def test_the_stream_covers_each_epoch_and_resumes():
    stream, resumed = PromptStream(7, seed=1, shuffle=True), PromptStream(7, seed=1, shuffle=True)
    rows = list(itertools.islice(stream, 17))
    assert sorted(rows[:7]) == sorted(rows[7:14]) == list(range(7))
    assert rows[:7] != rows[7:14]
    resumed.load_state_dict(json.loads(json.dumps(stream.state_dict())))
    assert list(itertools.islice(resumed, 20)) == list(itertools.islice(stream, 20))
    with pytest.raises(InputError, match=r"7 prompts.*has 8"):
        PromptStream(8, seed=1, shuffle=True).load_state_dict(stream.state_dict())
