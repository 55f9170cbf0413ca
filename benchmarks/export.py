"""How much of an adapter an export keeps: `python -m benchmarks.export RUN PROBLEMS.jsonl`.

"Kept" is the slope of the change in log-probabilities on the adapter's true change, and "error" their mean gap as a
share of that change. The weights are those of the export, and the arithmetic is float32.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from trl_zvp import export_model
from trl_zvp.store.loading import SavedModel


def log_probs(model: PreTrainedModel, texts: list[torch.Tensor]) -> torch.Tensor:
    """Of each token of the texts but their first."""
    each = [model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]) for ids in texts]
    return torch.cat(each).flatten().double()


def measure(run: str, rows: list[dict[str, str]]) -> dict[str, tuple[float, float]]:
    """For each way of rounding, what is kept and the error, on chats of a row's first value and its second."""
    saved = SavedModel(run)
    tokenizer, model = saved.tokenizer(), saved.load(dtype="float32")
    chats = [
        [{"role": r, "content": c} for r, c in zip(("user", "assistant"), row.values(), strict=False)] for row in rows
    ]
    texts = [torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"]) for chat in chats]
    with model.disable_adapter():
        start = log_probs(model, texts)
    true = log_probs(model, texts) - start
    nearest = model.merge_and_unload()
    for weight in nearest.parameters():
        weight.copy_(weight.bfloat16())
    with tempfile.TemporaryDirectory() as folder:
        exported = AutoModelForCausalLM.from_pretrained(export_model(run, folder, dtype="bfloat16"), dtype="float32")
    changes = {"export": log_probs(exported, texts) - start, "nearest": log_probs(nearest, texts) - start}
    return {
        way: (float(change @ true / (true @ true)), float((change - true).abs().mean() / true.abs().mean()))
        for way, change in changes.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="the folder of a LoRA adapter")
    parser.add_argument("problems", type=Path, help="rows of a question and a worked answer")
    parser.add_argument("--rows", type=int, default=16)
    options = parser.parse_args()
    lines = options.problems.read_text().splitlines()[-options.rows :]
    with torch.no_grad():
        for way, (kept, error) in measure(options.run, [json.loads(line) for line in lines]).items():
            print(f"| {way} | {kept:.0%} | {error:.0%} |")
