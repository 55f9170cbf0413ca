import re

import numpy as np
import pytest

from trl_zvp.method.verdicts import paired_difference
from trl_zvp.report.verdicts import compare_methods, sentences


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


@pytest.mark.parametrize(("methods", "looks"), [(2, [3, 5, 10]), (2, [3, None, None]), (2, range(2, 9)), (4, [3, 5])])
def test_one_who_adds_seeds_and_looks_again_gets_a_false_verdict_at_most_one_time_in_twenty(methods, looks):
    """A seed's luck is shared by the methods, and each run adds its own. `None` is as many as the advice names."""
    rng, trials, verdicts = np.random.default_rng(0), 1000, 0
    for _ in range(trials):
        scores = 0.5 + rng.normal(0, 0.03, 60) + rng.normal(0, 0.01, (methods, 60))
        seen, advised = [], None
        for seeds in looks:
            seen.append(seeds or min(max(advised, seen[-1] + 1), 60))
            runs = {
                m: {seed: {"accuracy": x} for seed, x in enumerate(row[: seen[-1]])} for m, row in enumerate(scores)
            }
            judged = compare_methods(runs, plan={"looks": dict.fromkeys(runs, seen)})["methods"]
            differences = [method["difference"] for method in judged.values()][1:]
            if any(difference["verdict"] in ("better", "worse") for difference in differences):
                verdicts += 1
                break
            advised = max(difference["seeds_needed"] for difference in differences)
    assert 0.015 < verdicts / trials <= 0.05


def runs_of(*rows, **more):
    return {
        f"m{i}": {seed: {"accuracy": x, "reward": x} | more for seed, x in enumerate(row)} for i, row in enumerate(rows)
    }


START = {"accuracy": 0.3, "reward": 0.3, "errors": {"accuracy": 0.01, "reward": 0.01}}


def test_it_says_first_whether_each_method_beat_the_start():
    said = list(sentences(compare_methods(runs_of([0.5, 0.51, 0.5], [0.1, 0.1, 0.11], [0.3, 0.31, 0.3]), START)))
    assert [text.split(" the starting model")[0] for text in said[:3]] == [
        *("m0 beat", "m1 is WORSE than", "m2 has not been shown to beat")
    ]
    assert (
        said[3].startswith("m1 is worse than m0")
        and "with 3, one that strikes every fifth run goes unseen 51%" in said[-1]
    )


def test_it_advises_no_seeds_when_nothing_has_learned():
    said = " ".join(sentences(compare_methods(runs_of([0.3, 0.25, 0.33], [0.31, 0.3, 0.26]), START)))
    assert "more seeds won't help" in said and "--tune" in said and "seeds would resolve" not in said


def test_it_says_how_many_seeds_would_decide_once_something_has_learned():
    said = " ".join(sentences(compare_methods(runs_of([0.5, 0.52, 0.54], [0.51, 0.5, 0.55]), START)))
    assert re.search(r"m1 against m0: can't tell yet, .* over 3 seeds\. About \d\d seeds would resolve a point", said)


def test_the_noise_of_the_starts_one_score_counts():
    runs = runs_of([0.32, 0.32, 0.321, 0.319])
    assert compare_methods(runs, START)["methods"]["m0"]["gain"]["verdict"] == "can't tell yet"
    assert (
        compare_methods(runs, START | {"errors": {"accuracy": 0.001}})["methods"]["m0"]["gain"]["verdict"] == "better"
    )


def test_no_verdict_from_a_part_of_the_runs_or_from_rewards_on_two_scales():
    runs = runs_of([0.5, 0.51, 0.5], [0.9, 0.91, 0.91])
    assert compare_methods(runs, plan={"looks": {}})["methods"]["m1"]["difference"]["verdict"] == "can't tell yet"
    runs["m0"][0]["values"], runs["m1"][0]["values"] = [0, 1], [0, 2]
    assert compare_methods(runs)["metric"] == "reward"
