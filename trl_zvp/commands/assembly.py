"""Turn a recipe into a trainer's arguments. Rewards and data are checked before any model loads."""

from typing import Any

from trl import get_peft_config, get_quantization_config
from trl.trainer.utils import get_callable_name

from trl_zvp.data.problems import Problems, read_problems
from trl_zvp.data.sources import hub_source
from trl_zvp.data.templates import choose_template
from trl_zvp.errors import InputError, require_choice
from trl_zvp.method.judge import KNOWN_CORRECTNESS_REWARDS
from trl_zvp.recipe import Recipe
from trl_zvp.store.loading import load_model, load_tokenizer
from trl_zvp.store.saved_models import adapter_base, require_model
from trl_zvp.user_code import import_function


def trainer_arguments(recipe: Recipe) -> dict[str, Any]:
    """The keyword arguments for any of the trainers."""
    task, args, model = recipe
    rewards = [import_function(path, "reward function") for path in task.reward_funcs]
    names = [get_callable_name(reward) for reward in rewards]
    if args.reward_weights is not None and len(args.reward_weights) != len(rewards):
        raise InputError(f"There are {len(args.reward_weights)} reward_weights for the reward_funcs {names}.")
    if args.zvp_correctness_reward is not None:
        require_choice("zvp_correctness_reward", args.zvp_correctness_reward, names)
    is_math = any(name in KNOWN_CORRECTNESS_REWARDS for name in names)
    train, held_out = _read_data(recipe, is_math)

    name, revision = model.model_name_or_path, model.model_revision
    require_model(name, revision)
    tokenizer = load_tokenizer(name, revision, args.trust_remote_code)
    template = choose_template(task.prompt_template, tokenizer, is_math)
    arguments = {
        "model": name,
        "reward_funcs": rewards,
        "args": args,
        "train_dataset": train.with_template(template),
        "eval_dataset": held_out and held_out.with_template(template),
        "processing_class": tokenizer,
    }
    options = {"revision": revision, "dtype": model.dtype, "attn_implementation": model.attn_implementation}
    options = {key: value for key, value in options.items() if value is not None} | (args.model_init_kwargs or {})
    if (quantization := get_quantization_config(model)) is not None:
        options["quantization_config"] = quantization
    if adapter_base(name, revision):  # go on training that adapter
        placement = {"device_map": None} if args.world_size > 1 else {}
        return arguments | {"model": load_model(name, trainable=True, **options | placement)}
    args.model_init_kwargs = options
    return arguments | {"peft_config": get_peft_config(model)}


def _read_data(recipe: Recipe, is_math: bool) -> tuple[Problems, Problems | None]:
    task, args, _ = recipe
    shared: dict[str, Any] = {"seed": args.data_seed or 0, "math_answers": is_math}
    own: dict[str, Any] = {"config_name": task.dataset_config, "deduplicate": task.deduplicate}
    columns: dict[str, Any] = {"problem_column": task.problem_column, "answer_column": task.answer_column}
    source = str(task.dataset_name)
    train = read_problems(
        source, split=task.dataset_train_split, max_problems=task.max_problems, **shared | own | columns
    )
    if not (task.eval_dataset_name or task.dataset_test_split):
        if args.eval_strategy != "no":
            raise InputError("eval_strategy is set, but neither eval_dataset_name nor dataset_test_split.")
        return train, None
    if task.eval_dataset_name is None:
        shared |= own
    # A public benchmark has its own layout. The user's files share one.
    if not hub_source(task.eval_dataset_name or ""):
        shared |= columns
    held_out = task.eval_dataset_name or source
    return train, read_problems(held_out, split=task.dataset_test_split, max_problems=task.max_eval_problems, **shared)
