"""The `trl-zvp` command: arguments in, one call out. Heavy imports wait until a command needs them."""

import argparse
import logging
import sys
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

from trl_zvp import __version__
from trl_zvp.errors import InputError, SamplingLimitError, ZVPWarning


def _train(flags: list[str]) -> None:
    from trl_zvp.recipe import parse_recipe
    from trl_zvp.train import train

    train(parse_recipe(flags))


def _probe(flags: list[str]) -> None:
    from trl_zvp.assembly import trainer_arguments
    from trl_zvp.probe import PROBLEMS, probe_model
    from trl_zvp.recipe import parse_recipe

    recipe = parse_recipe(flags, prog="trl-zvp probe")
    result = probe_model(**trainer_arguments(recipe), max_problems=recipe.task.max_eval_problems or PROBLEMS)
    if recipe.args.should_log:
        print("\n".join(textwrap.fill(line, 100) for line in str(result).splitlines()))


def _eval(**options: Any) -> None:
    from trl_zvp.evaluate import evaluate_model
    from trl_zvp.results import print_results

    print_results(evaluate_model(**options))


def _report(**options: Any) -> None:
    from trl_zvp.report.page import write_report

    print(f"Wrote {write_report(**options)}")


def _push(**options: Any) -> None:
    from trl_zvp.hub import push_run

    print(f"Pushed {push_run(**options)}")


def _demo(**options: Any) -> None:
    from trl_zvp.demo import run_demo

    run_demo(**options)


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError("write true or false")
    return text.lower() == "true"


def build_parser() -> argparse.ArgumentParser:
    """Options that aren't given stay out of the result, so the functions' own defaults apply."""
    parser = argparse.ArgumentParser(prog="trl-zvp", description="RL-ZVP for Hugging Face TRL.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    switch: dict[str, Any] = {"type": _boolean, "nargs": "?", "const": True, "metavar": "true|false"}

    def command(name: str, function: Any, summary: str, **options: Any) -> Any:
        sub = commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS, **options
        )
        sub.set_defaults(function=function)
        return sub.add_argument

    add = command("demo", _demo, "train a small model on generated arithmetic, with no data download")
    add("--output_dir", default="runs/demo", help="where the model is saved (runs/demo)")
    add("--seed", type=int, help="(0)")
    add("--max_steps", type=int, help="updates (16)")
    add("--model_name_or_path", help="(HuggingFaceTB/SmolLM2-135M-Instruct)")

    # TRL's parser reads the flags of these two.
    command("probe", _probe, "sample without training, and say whether RL-ZVP can help", add_help=False)
    command("train", _train, "train with RL-ZVP, GRPO, dynamic sampling or GRESO", add_help=False)

    add = command("eval", _eval, "measure Acc@K and Pass@K; run it again to resume")
    add("--model_name_or_path", required=True, help="a model, an adapter or a checkpoint")
    add("--benchmarks", nargs="+", metavar="NAME_OR_FILE", help="(the paper's six)")
    add("--output_dir", help="(eval/ in the model's folder)")
    add("--num_samples", type=int, metavar="K", help="responses for each problem (8)")
    add("--max_completion_length", type=int, help="(4096)")
    add("--temperature", type=float, help="0 is greedy (1.0)")
    add("--top_p", type=float, help="(0.7)")
    add("--prompt_template", help="chat, base, raw, or a text with {problem} (the one used in training)")
    add("--problem_column", help="(found by its name)")
    add("--answer_column", help="(found by its name)")
    add("--split", help="of a saved or Hub data set")
    add("--max_problems", type=int, help="a fixed random subset of each benchmark")
    add("--seed", type=int, help="of the sampling (0)")
    add("--batch_size", type=int, help="responses generated at once (32; 512 with vLLM)")
    add("--dtype", help="(the model's own on a GPU, float32 on a CPU)")
    add("--use_vllm", **switch)
    add("--vllm_gpu_memory_utilization", type=float, help="(0.85)")

    add = command("report", _report, "write one HTML page that compares runs")
    add("runs", nargs="+", metavar="RUN", help="folders from training or evaluation")
    add("--output_dir", help="for report.html and its plots (report)")

    add = command("push", _push, "publish a trained model or adapter on the Hub, with its evaluation results")
    add("run", metavar="RUN", help="the folder that training saved")
    add("--hub_model_id", required=True, metavar="USER/NAME")
    add("--private", **switch)
    return parser


def _print_messages_plainly() -> None:
    logger = logging.getLogger("trl_zvp")
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler()]
    show = warnings.showwarning

    def show_ours_briefly(message: Any, category: type[Warning], *where: Any, **more: Any) -> None:
        if category is ZVPWarning:
            print(f"\nWarning: {message}", file=sys.stderr)
        else:
            show(message, category, *where, **more)

    warnings.showwarning = show_ours_briefly


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = build_parser()
    parsed, flags = parser.parse_known_args(argv)
    options = vars(parsed)
    function = options.pop("function")
    if function in (_train, _probe):
        options["flags"] = flags
    elif flags:
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    try:
        with warnings.catch_warnings():
            _print_messages_plainly()
            function(**options)
    except (InputError, SamplingLimitError, OSError) as error:
        print(f"trl-zvp: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("trl-zvp: interrupted. The same train or eval command resumes from what is saved.", file=sys.stderr)
        return 130
    return 0
