"""The starting models of the small tasks."""

import random
from pathlib import Path
from types import ModuleType

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM, get_wsd_schedule


def pretrain(task: ModuleType, steps: int, folder: Path) -> None:
    """Teach a new model on the demonstrations of `maze` or `spelling`, and save it."""
    torch.manual_seed(0)
    rng, tokenizer = random.Random(0), task.tokenizer()
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": len(tokenizer)}
    model = Qwen3ForCausalLM(Qwen3Config(**shape, pad_token_id=0, eos_token_id=1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, weight_decay=0.1)
    schedule = get_wsd_schedule(optimizer, 0, steps * 3 // 4, steps, decay_type="linear")
    for _ in range(steps):
        prompts = rng.sample(task.prompts("supervised"), 32)
        texts = [prompt + rng.choice(task.demonstrations(prompt)) + "<eos>" for prompt in prompts]
        ids = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")["input_ids"]
        is_prompt = torch.arange(ids.size(1)) < torch.tensor([[len(prompt)] for prompt in prompts])
        model(ids, labels=ids.masked_fill((ids == tokenizer.pad_token_id) | is_prompt, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    tokenizer.save_pretrained(unfinished := folder.with_name(f"{folder.name}.unfinished"))
    model.save_pretrained(unfinished)
    unfinished.rename(folder)
