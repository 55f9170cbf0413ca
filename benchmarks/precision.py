"""The entropy's error in half precision against float64, on a real model's hidden states."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.measure import print_row
from benchmarks.workload import SMOLLM2
from trl_zvp import load_problems
from trl_zvp.heads.table import HEADS


def _entropy(logits: torch.Tensor) -> torch.Tensor:
    return torch.special.entr(logits.double().softmax(dim=1)).sum(dim=1)


def compare(hidden: torch.Tensor, weight: torch.Tensor, temperature: float) -> None:
    """The targets are sampled, as in training."""
    exact_logits = hidden.double() @ weight.double().T / temperature
    exact = _entropy(exact_logits)
    targets = exact_logits.softmax(dim=1).multinomial(1)[:, 0]
    for dtype in (torch.bfloat16, torch.float16):
        x, w = hidden.to(dtype).requires_grad_(), weight.to(dtype)
        ours = HEADS[x.is_cuda, False](x, w, targets, temperature)[1]
        assert ours is not None
        error, plain = ((h - exact).abs().mean().item() for h in (ours, _entropy((x @ w.T).float() / temperature)))
        print_row(temperature, dtype, f"{error:.4f}", f"{plain:.4f}", f"{error / plain:.2f}", f"{ours.min():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--data", help="a file of GSM8K (default: from the Hub)")
    options = parser.parse_args()
    torch.manual_seed(0)
    problems = load_problems(options.data or "openai/gsm8k", config_name=None if options.data else "main")
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).requires_grad_(False)
    chats = [[*row["prompt"], {"role": "assistant", "content": row["answer"]}] for row in problems.select(range(2))]
    states = [model.model(**tokenizer.apply_chat_template(c, return_tensors="pt")).last_hidden_state[0] for c in chats]
    print(f"{sum(map(len, states))} tokens; errors are means, in nats\n")
    print_row("temperature", "dtype", "one pass", "plain logits", "ratio", "lowest entropy", header=True)
    for value in (1.0, 0.7):
        compare(torch.cat(states).to(options.device), model.lm_head.weight.to(options.device), value)
