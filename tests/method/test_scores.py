import itertools
import random
from statistics import fmean

import pytest
from scipy import stats

from trl_zvp.method.scores import estimate_difference, estimate_share, pass_at_k, problem_scores


@pytest.mark.parametrize("right", range(7))
def test_pass_at_k_is_the_mean_over_subsets(right):
    samples = [1] * right + [0] * (6 - right)
    for k in range(1, 7):
        assert pass_at_k(6, right, k) == pytest.approx(fmean(map(max, itertools.combinations(samples, k))))


def test_problem_scores():
    expected = {"acc@4": [0, 0.25], "pass@4": [0, 1], "pass@1": [0, 0.25], "pass@2": [0, 0.5]}
    assert problem_scores([0, 1], 4) == expected


def test_a_score_of_zero_has_wilsons_interval():
    wilson = stats.binomtest(0, 30).proportion_ci(method="wilson")
    assert estimate_share([[0.0] * 30]) == pytest.approx((0, wilson.low, wilson.high))


def test_the_interval_covers_the_true_mean():
    rng = random.Random(0)
    estimates = [estimate_share([[rng.betavariate(0.3, 0.7) for _ in range(40)]]) for _ in range(400)]
    assert 0.92 < fmean(e.low <= 0.3 <= e.high for e in estimates) < 0.98


def test_benchmarks_count_equally_whatever_their_size():
    assert estimate_share([[1.0] * 90, [0.0] * 10]).mean == 0.5


def test_a_paired_difference_has_students_interval():
    differences = [0.1, -0.2, 0.3, 0.0, 0.25]
    assert estimate_difference([differences])[1:] == pytest.approx(
        stats.ttest_1samp(differences, 0).confidence_interval()
    )
