import numpy as np
import pytest

from trl_zvp.method.verdicts import paired_difference
from trl_zvp.report.verdicts import judge_methods


def test_values_worked_out_on_paper():
    result = paired_difference({0: 0.51, 1: 0.42, 2: 0.63, 9: 1.0}, {0: 0.5, 1: 0.4, 2: 0.6})
    half = 4.3027 * 0.01 / 3**0.5
    assert [result[name] for name in ("mean", "low", "high")] == pytest.approx(
        [0.02, 0.02 - half, 0.02 + half], abs=1e-5
    )
    # t / sqrt(n) first falls below 1 at n = 7.
    assert (result["verdict"], result["seeds"], result["seeds_needed"]) == ("can't tell yet", 3, 7)


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        ([0.9], "can't tell yet"),
        ([0.6, 0.61, 0.6], "better"),
        ([0.4, 0.41, 0.4], "worse"),
        ([0.51, 0.51], "can't tell yet"),
    ],
)
def test_verdicts(scores, verdict):
    result = paired_difference(dict(enumerate(scores)), dict.fromkeys(range(3), 0.5), resolution=0.01)
    assert (result["verdict"], result["low"] is None) == (verdict, len(scores) == 1)


@pytest.mark.parametrize(("methods", "seeds"), [(2, 3), (5, 4)])
def test_equal_methods_get_a_verdict_about_one_time_in_twenty(methods, seeds):
    """A seed's luck is shared by the methods, and each run adds its own."""
    rng, trials, verdicts = np.random.default_rng(0), 1500, 0
    for _ in range(trials):
        scores = 0.5 + rng.normal(0, 0.03, seeds) + rng.normal(0, 0.003, (methods, seeds))
        runs = {str(m): {seed: {"accuracy": value} for seed, value in enumerate(row)} for m, row in enumerate(scores)}
        differences = [method["difference"] for method in judge_methods(runs)["methods"].values()]
        verdicts += any(difference["verdict"] in ("better", "worse") for difference in differences[1:])
    assert 0.03 < verdicts / trials < 0.065
