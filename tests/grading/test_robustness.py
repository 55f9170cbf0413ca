"""The grader from any thread or script, and on answers that would stall it."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from tests.support import EOS, TOKENIZER, make_trainer, step_logs
from trl_zvp import ZVPTrainer, math_reward
from trl_zvp.grading import reward

HALF = "\\boxed{\\frac{2}{4}}"
TOWER = "\\boxed{9^{9^{9^{9}}}}"
STALL = "\\boxed{\\binom{2000000000}{1000000000}}"  # the parser multiplies it out


def workers(process=None):
    children = [child for child in psutil.Process(process).children() if "--process-name" in child.cmdline()]
    return [child for child in children if child.environ().get("PYTHONHASHSEED") == "0"]


def test_threads_get_their_own_verdicts():
    with ThreadPoolExecutor(4) as pool:
        scores = pool.map(lambda n: math_reward([f"\\boxed{{{n}/2}}"], [str(n // 2)])[0], range(40))
    assert list(scores) == [1, 0] * 20


@pytest.mark.parametrize(
    "completion",
    [
        TOWER,
        "\\boxed{(10^{10})!}",
        "\\boxed{" + "(" * 900 + "1" + ")" * 900 + "}",
        "\\boxed{" + "1+" * 500_000 + "1}",
        "\\boxed{" * 150_000,
        "Answer: " * 130_000,
        "<answer>" * 130_000,
        "\\boxed{1}" + "\nAnswer: it fits well" * 50_000,
        "\\boxed{x<1} or " * 50_000,
        "\\boxed{0." + "3" * 1900 + "x}",
        "\\boxed{1" + " cm" * 600 + "!}",
        "\\boxed{1} " + " " * 1_000_000 + "\\boxed{1}",
    ],
    ids=lambda completion: completion[:24],
)
def test_a_hostile_answer_scores_0_and_the_next_is_graded(completion):
    assert math_reward([completion, HALF], ["0.5", "0.5"]) == [0, 1]


def test_an_answer_that_stalls_is_given_up_and_the_next_is_graded():
    assert [(g.score, g.gave_up) for g in reward.grade_answers([STALL, HALF], ["0.5"] * 2)] == [(0, True), (1, False)]


def test_an_answer_after_a_megabyte_of_text():
    assert math_reward(["Let me think. " * 80_000 + HALF], ["0.5"]) == [1]


def test_a_killed_worker_is_replaced():
    assert math_reward([HALF], ["0.5"]) == [1]
    (worker,) = workers()
    if sys.platform == "linux":
        assert worker.rlimit(psutil.RLIMIT_AS)[0] == 2 << 30
        assert not any("torch" in mapped.path for mapped in worker.memory_maps())
    worker.kill()
    while worker.is_running():
        time.sleep(0.01)
    assert math_reward([HALF], ["0.5"]) == [1]


def test_a_script_grades_in_its_own_pools_and_ends_quietly(tmp_path):
    (tmp_path / "script.py").write_text(
        "import multiprocessing\nfrom concurrent.futures import ProcessPoolExecutor\n"
        "from trl_zvp import math_reward\n"
        f"def grade(gold):\n    return math_reward([{HALF!r}], [gold])\n"
        "if __name__ == '__main__':\n"
        "    pool = multiprocessing.Pool(1)\n    print(pool.map(grade, ['0.5']))\n    pool.close(), pool.join()\n"
        "    with ProcessPoolExecutor(1) as pool:\n        print(*pool.map(grade, ['0.6']))\n"
    )
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("[[1.0]]\n[0.0]\n", "")


def test_a_completion_is_not_executed(tmp_path):
    code = f"__import__('pathlib').Path({str(tmp_path / 'ran')!r}).touch()"
    assert math_reward([f"\\boxed{{{code}}}", f"Answer: {code}", f"\\boxed{{\\text{{{code}}}}}"], ["1"] * 3) == [0] * 3
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("busy", [False, True])
def test_an_unguarded_script_runs_once_and_its_worker_dies_with_it(tmp_path, busy):
    script = tmp_path / "unguarded.py"
    then = f"math_reward([{STALL!r}], ['1'])" if busy else "pass"
    script.write_text(
        f"from trl_zvp import math_reward\nprint(math_reward([{HALF!r}], ['0.5']), flush=True)\n{then}\ninput()"
    )
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "[1.0]\n"
        (worker,) = workers(parent.pid)
        time.sleep(0.3)
        parent.kill()
    for _ in range(300):
        try:
            if worker.status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.1)
    pytest.fail("the worker outlived its parent")


@pytest.mark.parametrize("classes", [(GRPOTrainer, GRPOConfig), (ZVPTrainer,)])
def test_in_a_trainer_failures_are_counted(tmp_path, classes):
    texts = [HALF, "\\boxed{" + "1+" * 1001 + "1}", "no idea", "\\boxed{3}"]

    def rollout(prompts, trainer):
        ids = [[*TOKENIZER.encode(texts[i % 4]), EOS] for i in range(len(prompts))]
        return {"prompt_ids": TOKENIZER(prompts)["input_ids"], "completion_ids": ids, "logprobs": None}

    data = Dataset.from_dict({"prompt": ["Half?"], "solution": ["0.5"]})
    extra = {"reward_funcs": math_reward, "train_dataset": data, "rollout_func": rollout}
    trainer = make_trainer(tmp_path, None, *classes, extra=extra, per_device_train_batch_size=4)
    trainer.train()
    (log,) = step_logs(trainer)
    assert (log["reward"], log["grading/frac_timeout"], log["grading/frac_no_answer"]) == (0.25, 0.25, 0.25)
