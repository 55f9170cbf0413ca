"""Two gloo processes on loopback. One launch serves all tests."""

import json
import os
import socket
import subprocess
import sys

import pytest
import trl

from tests.support import ROOT
from tests.trainers.on_two_processes import CASES, SKIPS

pytestmark = pytest.mark.xdist_group("two processes")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "LOCAL_WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "tests.trainers.on_two_processes", folder]
    processes = [subprocess.Popen(command, cwd=ROOT, env=environment | {"RANK": r, "LOCAL_RANK": r}) for r in "01"]
    try:
        assert [process.wait(timeout=400) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("backend", ["liger", "trl"])
@pytest.mark.parametrize("case", CASES)
def test_the_update_matches_the_reference(ranks, case, backend):
    assert max(rank[f"{case}, {backend}"]["error"] for rank in ranks) < 1e-3


@pytest.mark.parametrize(
    ("case", "right", "wrong", "rollouts"),
    [("cut group", 1 / 3, 1 / 3, 12), ("one rank without ties", 1 / 4, 1 / 4, 16), ("ds", 2 / 9, 2 / 9, 36)],
)
def test_logs_are_global(ranks, case, right, wrong, rollouts):
    first, second = (rank[f"{case}, liger"]["log"] for rank in ranks)
    ours = [name for name in first if name.startswith(("groups/", "advantage/", "generated_tokens"))]
    assert [first[name] for name in ours] == [second[name] for name in ours]
    assert (first["groups/frac_all_right"], first["groups/frac_all_wrong"]) == pytest.approx((right, wrong))
    assert first["rollouts"] == rollouts


@pytest.mark.parametrize("backend", ["liger", "trl"])
def test_lora_with_masked_and_one_token_responses_matched_the_reference(ranks, backend):
    assert [rank[f"lora, {backend}"] for rank in ranks] == [[backend] * 2] * 2


def test_a_trained_head_under_fsdp2(ranks):
    assert max(error for rank in ranks for error in rank["fsdp2"]) < 1e-3


@pytest.mark.parametrize("case", SKIPS)
def test_skipping_keeps_grpo_trainers_update(ranks, case):
    assert max(rank[f"skips, {case}"]["error"] for rank in ranks) < 1e-4


def test_skipping_under_fsdp2(ranks):
    assert max(error for rank in ranks for error in rank["fsdp2, skips"]) < 1e-3


def test_the_processes_share_the_rows_that_run(ranks):
    first, second = (rank["skips, rows move"]["tokens"] for rank in ranks)
    assert (min(first[:4]) > 20, second[:4]) == (True, [1] * 4)  # old log-probabilities are taken where the rows are
    assert len(first) == len(second)
    assert sum(first[4:]) == pytest.approx(sum(second[4:]), rel=0.15)


@pytest.mark.parametrize(("case", "tokens"), [("bnpo", {1}), ("padded", {2}), ("no row", {1})])
def test_a_process_with_no_rows_runs_next_to_nothing(ranks, case, tokens):
    assert set(ranks[1][f"skips, {case}"]["tokens"][-2:]) == tokens


def test_a_process_with_no_rows_adds_nothing_to_trls_metrics(ranks):
    for ours, stock in (rank["idle logs"] for rank in ranks):
        names = [name for name in stock if name.startswith(("entropy", "vespo/"))]
        names += [name for name in stock if name.startswith("sampling/") and not trl.__version__.startswith("1.16")]
        assert len(names) >= 2
        assert {name: ours[name] for name in names} == pytest.approx({name: stock[name] for name in names}, rel=1e-3)
        assert ours["skipped/frac_responses"] == 0.5


def test_resume(ranks):
    assert [rank["resume error"] for rank in ranks] == [[0, 0, 0]] * 2


def test_the_supervised_stage_and_then_rl_keep_the_processes_alike(ranks):
    first, second = (rank["supervised"] for rank in ranks)
    stage, both = first
    assert first == second and any(stage) and both != stage


def test_a_model_that_was_scored_first_still_trains_on_all_processes_rows(ranks):
    assert max(error for rank in ranks for error in rank["scored first"]) < 1e-3


def test_each_process_grades(ranks):
    assert [rank["grades"] for rank in ranks] == [[1, 0], [1, 0]]
