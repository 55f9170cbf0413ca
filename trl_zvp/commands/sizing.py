"""Choose a recipe's adapter, precision, batches and length from the sizes of the model, the task and the device.

Memory is estimated from the model's shape. `trl-zvp check` measures it.
"""

import math
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, NamedTuple, Self

import torch
from transformers import AutoModel, PreTrainedConfig

from trl_zvp.config import LENGTH
from trl_zvp.data.context import context_size
from trl_zvp.errors import InputError
from trl_zvp.precision import emulates_bf16, in_place_of_bf16

GIB = 2**30
_BESIDE_WEIGHTS = 5 * GIB  # what training takes for CUDA, the adapter, the head's logits and the activations
_VLLM_SHARE = 0.5
_UPDATES_IN_A_BATCH = 4  # a GPU decodes four times the rows in little more time
# Parameters times tokens that a CPU trains on in some minutes: 20 updates of 16 responses with SmolLM2-135M.
_CPU_WORK = 135e6 * 20 * 16 * 150


class Device(NamedTuple):
    name: str
    memory: int | None = None  # in bytes; `None` unless it is a CUDA GPU
    has_bf16: bool = False
    has_vllm: bool = False

    @classmethod
    def here(cls, use_cpu: bool) -> Self:
        if use_cpu or not torch.cuda.is_available():
            return cls("CPU")
        gpu = torch.cuda.get_device_properties(0)
        return cls(gpu.name, gpu.total_memory, not emulates_bf16(), find_spec("vllm") is not None)


class Shape(NamedTuple):
    """The sizes of a model and of its task."""

    config: PreTrainedConfig
    parameters: int
    is_adapter: bool
    problems: int
    prompt: int  # tokens in the longest
    response: int | None  # tokens that a right response needs, where the data shows that
    always_thinks: bool
    is_plain: bool  # without images, tools or an environment, whose tokens can't be counted beforehand


def count_parameters(config: PreTrainedConfig, trust_remote_code: bool) -> int:
    """Without reading a weight."""
    with torch.device("meta"):
        backbone = AutoModel.from_config(config, trust_remote_code=trust_remote_code)
    has_own_head = not getattr(config, "tie_word_embeddings", False)
    return backbone.num_parameters() + (backbone.get_input_embeddings().weight.numel() if has_own_head else 0)


@dataclass
class NewRecipe:
    """A recipe as it is written: groups of settings, each under a comment. What the user `given` always wins."""

    given: dict[str, Any]
    sections: list[tuple[str, dict[str, object]]] = field(default_factory=list)

    def add(self, comment: str, **settings: object) -> None:
        self.sections.append((comment, {name: self.given.get(name, value) for name, value in settings.items()}))

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for _, section in self.sections for name, value in section.items()} | self.given


def size_training(draft: NewRecipe, shape: Shape, device: Device) -> None:
    """Add the sections on the weights, the sampling and the updates."""
    is_lora = draft.given.get("use_peft", True)
    if is_lora and not shape.is_adapter:
        lora = {"lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.0, "lora_target_modules": "all-linear"}
        draft.add("Train a LoRA adapter on every linear layer.", use_peft=True, **lora)
    if device.memory is None:
        rate, updates = 1e-4, _size_for_cpu(draft, shape)
    else:
        rate, updates = 2e-5, 300
        _size_for_gpu(draft, shape, device, device.memory)
    length = {} if draft.given.keys() & set(LENGTH) else {"max_steps": updates}
    draft.add(
        "`trl-zvp tune` searches for a better learning rate. To train on, raise max_steps and run `train` again.",
        learning_rate=rate if is_lora else 1e-6,
        **length,
        eval_with_loss=False,
        logging_steps=1,
        save_steps=20,
        save_total_limit=2,
    )


def _response_limit(shape: Shape, for_reasoning: int) -> int:
    if shape.always_thinks or not shape.is_plain:
        wanted = max(4 * for_reasoning if shape.always_thinks else for_reasoning, shape.response or 0)
    else:
        wanted = shape.response or for_reasoning
    room = (context_size(shape.config) or math.inf) - shape.prompt
    return int(min(16 * math.ceil(wanted / 16), room))


def _size_for_cpu(draft: NewRecipe, shape: Shape) -> int:
    """Returns the updates that take some minutes."""
    group = draft.given.get("num_generations", 8)
    micro_batch = draft.given.get("per_device_train_batch_size", group)
    responses = math.lcm(min(2, shape.problems) * group, micro_batch)
    draft.add(
        "Small batches and short responses, for a CPU. With a GPU, run `init` again there.",
        num_generations=group,
        num_generations_eval=2,
        max_completion_length=_response_limit(shape, 128),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=responses // micro_batch,
        bf16=False,
        activation_checkpointing=False,
        dataloader_pin_memory=False,
        merge_adapter_for_sampling=True,
    )
    tokens = responses * (draft.settings["max_completion_length"] + shape.prompt / group)
    return min(max(round(_CPU_WORK / (shape.parameters * tokens)), 4), 20)


def _size_for_gpu(draft: NewRecipe, shape: Shape, device: Device, memory: int) -> None:
    weights = _choose_precision(draft, shape, device, memory)
    vllm_fits = weights + _BESIDE_WEIGHTS <= (1 - _VLLM_SHARE) * memory and not draft.settings.get("load_in_4bit")
    use_vllm = draft.given.get("use_vllm", device.has_vllm and device.has_bf16 and shape.is_plain and vllm_fits)
    limit = draft.given.get("max_completion_length") or _response_limit(shape, 2048 if use_vllm else 1024)
    if use_vllm:
        memory = int((1 - _VLLM_SHARE) * memory)
        longest = 1024 * math.ceil((1.2 * shape.prompt + limit) / 1024)
        draft.add(
            "vLLM samples, in its own share of the GPU's memory.",
            use_vllm=True,
            vllm_mode="colocate",
            vllm_gpu_memory_utilization=_VLLM_SHARE,
            vllm_max_model_length=min(longest, context_size(shape.config) or longest),
        )

    group, text = draft.given.get("num_generations", 8), shape.config.get_text_config()
    responses = group * min(8 if use_vllm else 4, shape.problems)
    # With checkpointing, each layer's input is kept, and one layer's activations come on top.
    per_response = (shape.prompt + limit) * text.hidden_size * (text.num_hidden_layers + 40) * 2
    fitting = [size for size in (8, 4, 2) if responses % size == 0 and size * per_response <= (memory - weights) / 4]
    micro_batch = draft.given.get("per_device_train_batch_size", max(fitting, default=1))
    accumulation = draft.given.get("gradient_accumulation_steps", math.lcm(responses, micro_batch) // micro_batch)
    wide = _UPDATES_IN_A_BATCH * micro_batch * accumulation
    is_wide = wide <= group * shape.problems and "steps_per_generation" not in draft.given
    draft.add(
        f"Each update trains on {micro_batch * accumulation} responses. If memory runs out, halve the batch size and "
        "double the accumulation.",
        num_generations=group,
        max_completion_length=limit,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=accumulation,
    )
    if is_wide:
        comment = "Sample for several updates at once, which takes a GPU little longer than for one."
        draft.add(comment, generation_batch_size=wide, epsilon_high=0.28)


def _choose_precision(draft: NewRecipe, shape: Shape, device: Device, memory: int) -> float:
    """Returns the bytes that the weights then take."""
    dtype = "bfloat16" if device.has_bf16 else in_place_of_bf16(shape.config)
    if not draft.given.keys() & {"bf16", "fp16"}:
        comment = "Half precision." if device.has_bf16 else "This GPU has no bf16 hardware."
        mixed = {"fp16": True} if dtype == "float16" else {"bf16": dtype == "bfloat16"}
        draft.add(comment, dtype=dtype, **mixed)
    weights = shape.parameters * (4 if draft.settings.get("dtype", "float32") == "float32" else 2)
    may_quantise = draft.given.get("use_peft", True) and not draft.given.get("load_in_8bit")
    if not draft.given.get("load_in_4bit", may_quantise and weights > 0.45 * memory):
        return weights
    comment = "The weights are held in 4 bits (QLoRA), which needs `pip install trl-zvp[qlora]`."
    draft.add(comment, load_in_4bit=True, use_bnb_nested_quant=True)
    quantised = 0.7 * shape.parameters  # the embeddings stay in half precision
    if quantised + _BESIDE_WEIGHTS > memory and "load_in_4bit" not in draft.given:
        raise InputError(
            f"Even in 4 bits, training this model takes about {(quantised + _BESIDE_WEIGHTS) / GIB:.0f} GiB, and the "
            f"{device.name} has {memory / GIB:.0f}. Choose a smaller model, or give --load_in_4bit true to try it."
        )
    return quantised
