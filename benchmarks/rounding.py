"""What precision and quantisation do to a model's fingerprint: `python -m benchmarks.rounding`."""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from trl_zvp.store.fingerprint import fingerprint_of, gap
from trl_zvp.store.loading import keep_4_bit_layout

FOUR_BITS = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}


def compare(name: str, other: str | None) -> None:
    """Print each way's gap from the float32 model, in nats."""
    stored = fingerprint_of(
        AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    )
    ways: dict[str, tuple[str, dict[str, Any]]] = {kind: (name, {"dtype": kind}) for kind in ("float16", "bfloat16")}
    ways["4 bits"] = name, {"dtype": "float32", **FOUR_BITS}
    ways |= {other: (other, {"dtype": "float32"})} if other else {}
    for label, (source, options) in ways.items():
        keep_4_bit_layout(model := AutoModelForCausalLM.from_pretrained(source, **options))
        print(f"| {label} | {gap(model, stored):.3f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--other", help="another model with the same tokenizer")
    options = parser.parse_args()
    with torch.no_grad():
        compare(options.model, options.other)
