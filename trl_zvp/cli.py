"""The `trl-zvp` command: arguments in, one call out. Heavy imports wait until a command needs them."""

import argparse
import inspect
import logging
import sys
import warnings
from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import Any

import trl_zvp
from trl_zvp.errors import CheckError, InputError, NoVerdictError, SamplingLimitError, ZVPWarning
from trl_zvp.evaluation.config import flags as evaluation_flags
from trl_zvp.grading.calls import arose_in_reward
from trl_zvp.redaction import without_secrets

_RECIPE_COMMANDS = ("probe", "check", "train")  # their help is that of TRL's parser
_ON_TOP_OF_RECIPES = (*_RECIPE_COMMANDS, "init", "compare", "tune")  # they get the flags as typed


class _Command(argparse.ArgumentParser):
    """Its help shows the defaults of the function that it calls, which is imported only then."""

    def format_help(self) -> str:
        parameters = inspect.signature(resolve_name(self.get_default("defaults_from"))).parameters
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

    def command(name: str, calls: str, summary: str, defaults_from: str = "") -> Callable[..., object]:
        """Returns its `add_argument`."""
        options: dict[str, Any] = {"argument_default": argparse.SUPPRESS, "add_help": name not in _RECIPE_COMMANDS}
        options["allow_abbrev"] = name not in _ON_TOP_OF_RECIPES  # it passes on the flags that it doesn't know
        sub = commands.add_parser(name, help=summary, description=summary, **options)
        sub.set_defaults(command=name, calls=f"trl_zvp.{calls}", defaults_from=f"trl_zvp.{defaults_from or calls}")
        return sub.add_argument

    add = command("demo", "commands.demo:run_demo", "train a small model on generated sums, with no data download")
    add("--output_dir", help="where the model is saved")
    add("--seed", type=int)
    add("--max_steps", type=int, help="updates")
    add("--model_name_or_path")

    summary = "write a recipe for a model, a data set and this machine; other flags are those of train"
    add = command("init", "commands.init:init", summary)
    add("--output", metavar="FILE.yaml", help="a new file")

    command("probe", "commands.probe:probe", "sample without training, and say whether RL-ZVP can help")
    summary = "measure a recipe's memory and time, and test its gradient against TRL's"
    command("check", "commands.check.command:check", summary)
    command("train", "commands.train:train", "train with RL-ZVP or a rival method")

    def experiment(name: str, calls: str, summary: str, defaults_from: str = "") -> Callable[..., object]:
        add = command(name, calls, f"{summary}; other flags are those of train", defaults_from)
        add("--config", metavar="FILE.yaml", help="the recipe")
        add("--methods", nargs="+", metavar="METHOD[:KEY=VALUE,...]", help="zvp, grpo, right_only and others")
        add("--benchmarks", nargs="+", metavar="NAME_OR_FILE", help="(the recipe's held-out data)")
        add("--workers", type=int, help="runs at a time (one for each GPU)")
        add("--output_dir")
        return add

    summary = "train several methods on several seeds, and say which is better than the first"
    add = experiment(
        "compare", "commands.compare.schedule:compare_command", summary, "commands.compare.schedule:compare"
    )
    add("--seeds", type=int, help="how many")
    add("--budget", help="what is equal among the methods: rollouts, updates or seconds")
    add("--budget_size", type=float, help="(for rollouts and updates: the recipe's length)")
    add("--tune", **switch, help="first find each method's own learning rate")

    summary = "spend some hours on the best model: search rates, then train the winner"
    add = experiment("tune", "commands.tune.command:tune", summary)
    add("--hours", type=float, required=True, help="for everything; it may be a fraction")

    summary = "score a model on held-out problems; run it again to resume"
    add = command("eval", "commands.evaluate:evaluate", summary)
    add("--config", metavar="FILE.yaml", help="a recipe, which these flags and those of train override")
    for names, options in evaluation_flags():
        add(*names, **options | switch if options.get("type") is bool else options)

    add = command("report", "commands.report:report", "write one HTML page on runs")
    add("runs", nargs="*", metavar="RUN", help="folders from training, evaluation or compare")
    add("--config", metavar="FILE.yaml", help="a recipe, whose output_dir is one more")
    add("--output_dir", help="for report.html and its plots")

    add = command("push", "publishing.hub:push_run", "publish a model or adapter on the Hub")
    add("run", metavar="RUN", help="the folder that training saved")
    add("--hub_model_id", required=True, metavar="USER/NAME")
    add("--private", **switch)
    add("--dry_run", **switch, help="list the files, and upload nothing")

    add = command("export", "publishing.export:export_model", "merge an adapter into a plain model")
    add("run", metavar="RUN", help="the adapter's folder")
    add("--output_dir", required=True)
    add("--dtype", help="of the weights (as the base model is stored)")
    add("--base_model", help="where the adapter's base model is (where it was in training)")
    add("--trust_remote_code", **switch)
    return parser


def _print_messages_plainly() -> None:
    logger = logging.getLogger("trl_zvp")
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler()]
    show = warnings.showwarning

    def show_ours_briefly(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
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
    command, calls, _ = (options.pop(name) for name in ("command", "calls", "defaults_from"))
    has_recipe = "config" in options or any(flag.partition("=")[0] == "--dataset_name" for flag in flags)
    if command in _ON_TOP_OF_RECIPES or (command == "eval" and has_recipe):
        options["flags"] = flags
    elif flags:
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    try:
        with warnings.catch_warnings():
            _print_messages_plainly()
            resolve_name(calls)(**options)
    except (InputError, CheckError, NoVerdictError, SamplingLimitError, OSError) as error:
        if arose_in_reward(error):
            raise
        print(f"trl-zvp: error: {without_secrets(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("trl-zvp: interrupted. Run the same command again to go on.", file=sys.stderr)
        return 130
    return 0
