"""The `trl-zvp` command: arguments in, one call out. Heavy imports wait until a command needs them."""

import argparse
import inspect
import logging
import sys
import warnings
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

import trl_zvp
from trl_zvp.errors import InputError, SamplingLimitError, ZVPWarning

_RECIPE_COMMANDS = ("probe", "train")


class _Command(argparse.ArgumentParser):
    """Its help shows the defaults of the function that it calls, which is imported only then."""

    def format_help(self) -> str:
        parameters = inspect.signature(resolve_name(self.get_default("calls"))).parameters
        for action in self._actions:
            default = getattr(parameters.get(action.dest), "default", None)
            if default not in (None, inspect.Parameter.empty):
                action.help = f"{action.help or ''} (default: {default})"
        return super().format_help()


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError("write true or false")
    return text.lower() == "true"


def build_parser() -> argparse.ArgumentParser:
    """Options that aren't given stay out of the result, so the functions' own defaults apply."""
    parser = argparse.ArgumentParser(prog="trl-zvp", description="RL-ZVP for Hugging Face TRL.")
    parser.add_argument("--version", action="version", version=trl_zvp.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_Command)
    switch: dict[str, Any] = {"type": _boolean, "nargs": "?", "const": True, "metavar": "true|false"}

    def command(name: str, calls: str, summary: str, shows: str | None = None) -> Any:
        """`shows` is a format for the function's result. TRL's parser reads the flags of a recipe's command."""
        options: dict[str, Any] = {"argument_default": argparse.SUPPRESS, "add_help": name not in _RECIPE_COMMANDS}
        sub = commands.add_parser(name, help=summary, description=summary, **options)
        sub.set_defaults(calls=f"trl_zvp.{calls}", shows=shows, command=name)
        return sub.add_argument

    add = command("demo", "commands.demo:run_demo", "train a small model on generated sums, with no data download")
    add("--output_dir", help="where the model is saved")
    add("--seed", type=int)
    add("--max_steps", type=int, help="updates")
    add("--model_name_or_path")

    command("probe", "commands.probe:probe", "sample without training, and say whether RL-ZVP can help")
    command("train", "commands.train:train", "train with RL-ZVP or a rival method")

    add = command("eval", "evaluation.evaluate:evaluate_model", "measure Acc@K and Pass@K; run it again to resume")
    add("--model_name_or_path", required=True, help="a model, an adapter or a checkpoint")
    add("--benchmarks", nargs="+", metavar="NAME_OR_FILE")
    add("--output_dir", help="(eval/ in the model's folder)")
    add("--num_samples", type=int, metavar="K", help="responses for each problem")
    add("--max_completion_length", type=int)
    add("--temperature", type=float, help="0 is greedy")
    add("--top_p", type=float)
    add("--prompt_template", help="chat, base, raw, or a text with {problem} (the one used in training)")
    add("--problem_column", help="(found by its name)")
    add("--answer_column", help="(found by its name)")
    add("--split", help="of a saved or Hub data set")
    add("--max_problems", type=int, help="a fixed random subset of each benchmark")
    add("--seed", type=int, help="of the sampling")
    add("--batch_size", type=int, help="responses generated at once (32; 512 with vLLM)")
    add("--dtype", help="(the model's own on a GPU, float32 on a CPU)")
    add("--use_vllm", **switch)
    add("--vllm_gpu_memory_utilization", type=float)

    add = command("report", "report.page:write_report", "write one HTML page that compares runs", "Wrote {}")
    add("runs", nargs="+", metavar="RUN", help="folders from training or evaluation")
    add("--output_dir", help="for report.html and its plots")

    add = command("push", "publishing.hub:push_run", "publish a model or adapter on the Hub", "Pushed {}")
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
    command, calls, shows = (options.pop(name) for name in ("command", "calls", "shows"))
    if flags and command not in _RECIPE_COMMANDS:
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    try:
        with warnings.catch_warnings():
            _print_messages_plainly()
            if command in _RECIPE_COMMANDS:
                options["recipe"] = resolve_name("trl_zvp.recipe:parse_recipe")(flags, f"trl-zvp {command}")
            result = resolve_name(calls)(**options)
        if command == "eval":
            resolve_name("trl_zvp.evaluation.results:print_results")(result)
        elif shows:
            print(shows.format(result))
    except (InputError, SamplingLimitError, OSError) as error:
        print(f"trl-zvp: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("trl-zvp: interrupted. The same train or eval command resumes from what is saved.", file=sys.stderr)
        return 130
    return 0
