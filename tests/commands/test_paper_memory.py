"""The configs fit their GPUs, by the bytes that follow from the models' sizes."""

import pytest

from benchmarks import work
from benchmarks.flops import LONGEST_PROMPT
from benchmarks.memory import GIB, VLLMS_WORKING_MEMORY
from tests.commands.test_configs import RECIPES, parse

CARD, PROCESSES = 79 * GIB, 8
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


@pytest.mark.parametrize("recipe", work.CARDS)
def test_a_lora_recipe_leaves_a_tenth_of_its_card_and_a_cache_for_two_groups(recipe):
    memory, setup = work.memory_of(recipe), work.setup_of(recipe)
    assert memory.held + memory.update + memory.vllm < 0.9 * memory.card
    assert memory.for_sampling > 2 * setup.group * (LONGEST_PROMPT + setup.limit) * setup.shape.cache_per_token


@pytest.mark.parametrize("name", [name for name in work.SHAPES if name in MODELS])
def test_the_shapes_give_the_published_sizes(name):
    shape = work.SHAPES[name]
    assert shape.linear_weights + shape.embedding_weights == pytest.approx(MODELS[name][0], rel=0.005)
