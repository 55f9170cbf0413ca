"""The bytes that the paper's configs leave to vLLM's cache on a GPU of 80 GB, counted from the models' sizes."""

import pytest

from tests.commands.test_configs import RECIPES, parse

GIB = 2**30
CARD, VLLMS_WORKING_MEMORY, PROCESSES = 79 * GIB, 1.5 * GIB, 8
# The parameters and layers of each. All have 8 key heads of size 128.
MODELS = {
    "Qwen/Qwen3-1.7B-Base": (1.72e9, 28),
    "Qwen/Qwen3-8B-Base": (8.19e9, 36),
    "meta-llama/Llama-3.2-3B-Instruct": (3.21e9, 28),
}


@pytest.mark.parametrize("name", [name for name in RECIPES if name.startswith("paper/")])
def test_the_cache_holds_a_group_of_the_longest_responses(name):
    recipe = parse(name)
    args, (parameters, layers) = recipe.args, MODELS[recipe.model.model_name_or_path]
    engine = args.vllm_gpu_memory_utilization * CARD
    cache = engine - 2 * parameters - VLLMS_WORKING_MEMORY
    token = layers * 2 * 8 * 128 * 2  # a key and a value in bf16
    assert cache >= args.num_generations * args.vllm_max_model_length * token

    # A shard of the float32 weights and Adam's two moments stays while vLLM samples.
    shard = 12 * parameters / PROCESSES
    assert engine + shard < 0.8 * CARD
    # The update adds whole gradients while it accumulates them, and activations.
    assert args.vllm_enable_sleep_mode or engine + shard + 4 * parameters < 0.7 * CARD
