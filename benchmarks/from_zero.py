"""From 0% right to a good model, by `init` and `train` on examples/tickets.py: `python -m benchmarks.from_zero`.

Each seed trains once with the supervised stage and once without. A run that is finished isn't repeated.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from trl_zvp.commands.assembly import Assembly
from trl_zvp.recipe import parse_recipe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = Path(__file__).parents[1] / "examples" / "tickets.py"


def python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True)


def both(flags: list[str], run: Path) -> dict[str, float]:
    """The held-out accuracy at the start, after the supervised stage and at the end, and the minutes that it took."""
    began, cpu = time.monotonic(), sum(os.times()[2:4])
    python("-m", "trl_zvp", "train", *flags)
    logs = json.loads((run / "trainer_state.json").read_bytes())["log_history"]
    start, *_, end = (log["eval_accuracy"] for log in logs if "eval_accuracy" in log)
    (sft,) = (log["sft_accuracy"] for log in logs if "sft_accuracy" in log)
    times = {"minutes": (time.monotonic() - began) / 60, "cpu_minutes": (sum(os.times()[2:4]) - cpu) / 60}
    return {"start": start, "sft": sft, "end": end} | times


def rl(flags: list[str], run: Path) -> dict[str, float]:
    """The same recipe without the stage. Its start is the same too, so that isn't scored again."""
    trainer = Assembly(parse_recipe([*flags, "--sft_steps", "0"])).trainer()
    trainer.train()
    return {"end": trainer.evaluate()["eval_accuracy"]}


ARMS = {"both": both, "rl": rl}


def train(arm: str, seed: int) -> dict[str, float]:
    run = Path("runs", f"{arm}-seed{seed}")
    result = run.with_suffix(".json")
    if not result.exists():
        flags = ["--config", "recipe.yaml", "--seed", str(seed), "--output_dir", str(run)]
        result.write_text(json.dumps(ARMS[arm](flags, run)))
    return json.loads(result.read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/from_zero"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(options.folder)
    if not Path("recipe.yaml").exists():
        python(EXAMPLE, "tickets.jsonl")
        task = ["--model_name_or_path", MODEL, "--dataset_name", "tickets.jsonl", "--sft_column", "worked"]
        python("-m", "trl_zvp", "init", *task, "--output", "recipe.yaml")
    results = {(arm, seed): train(arm, seed) for arm in options.arms for seed in options.seeds}
    for (arm, seed), result in results.items():
        print(arm, f"seed {seed}:", ", ".join(f"{name} {value:.3f}" for name, value in result.items()))


if __name__ == "__main__":
    main()
