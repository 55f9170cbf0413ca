"""The bytes that a LoRA recipe takes on its GPU, estimated from the sizes of its model."""

from dataclasses import dataclass

from benchmarks.flops import LONGEST_PROMPT, Setup
from trl_zvp.heads.liger import CHUNK_TOKENS

GIB = 2**30
CUDA_CONTEXT, VLLMS_WORKING_MEMORY = 0.75 * GIB, 1.5 * GIB  # both assumed


@dataclass(frozen=True)
class Memory:
    setup: Setup
    card: int
    in_4_bits: bool = False
    vllm_share: float = 0.0

    @property
    def held(self) -> float:
        """The base in bf16 or 4 bits. The adapter, its gradient and Adam's two moments are in float32."""
        shape = self.setup.shape
        base = (0.52 if self.in_4_bits else 2) * shape.linear_weights + 2 * shape.embedding_weights
        return CUDA_CONTEXT + base + 16 * shape.adapter_weights(self.setup.lora_rank)

    @property
    def update(self) -> float:
        """For a micro-batch of the longest rows: each layer's input, one layer in full, and a chunk of logits."""
        shape, tokens = self.setup.shape, self.setup.size * (LONGEST_PROMPT + self.setup.limit)
        per_token = (shape.layers + 16) * shape.hidden + 6 * shape.intermediate
        return 2 * tokens * per_token + 4 * CHUNK_TOKENS * shape.vocabulary

    @property
    def vllm(self) -> float:
        return self.vllm_share * self.card

    @property
    def for_sampling(self) -> float:
        """vLLM's cache, or without vLLM all that is free between updates."""
        if not self.vllm_share:
            return self.card - self.held
        shape = self.setup.shape
        return self.vllm - 2 * (shape.linear_weights + shape.embedding_weights) - VLLMS_WORKING_MEMORY
