"""The two starting models, and the evidence that they solve a maze in several ways."""

import random
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM, get_wsd_schedule

from benchmarks.study import maze
from benchmarks.study.plan import GROUP


def pretrain(steps: int, folder: Path) -> None:
    """Teach a new model on demonstrations, and save it."""
    torch.manual_seed(0)
    rng, tokenizer = random.Random(0), maze.tokenizer()
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": len(tokenizer)}
    model = Qwen3ForCausalLM(Qwen3Config(**shape, pad_token_id=0, eos_token_id=1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, weight_decay=0.1)
    schedule = get_wsd_schedule(optimizer, 0, steps * 3 // 4, steps, decay_type="linear")
    for _ in range(steps):
        texts = [p + rng.choice(maze.demonstrations(p)) + "<eos>" for p in rng.sample(maze.prompts("supervised"), 32)]
        ids = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")["input_ids"]
        labels = ids.masked_fill((ids == tokenizer.pad_token_id) | (torch.arange(ids.size(1)) < 2), -100)
        model(ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    tokenizer.save_pretrained(unfinished := folder.with_name(f"{folder.name}.unfinished"))
    model.save_pretrained(unfinished)
    unfinished.rename(folder)


@torch.no_grad()
def describe(folder: Path, problems: int, samples: int = 8 * GROUP) -> dict[str, Any]:
    """Sample routes for validation problems. Entropies are those of the moves of right responses."""
    torch.manual_seed(0)
    model, tokenizer = Qwen3ForCausalLM.from_pretrained(folder), maze.tokenizer()
    verdicts, distinct, peaks_at_fork = [], [], []
    entropies: dict[bool, list[float]] = {True: [], False: []}
    for prompt in maze.dataset("validation", problems)["prompt"]:
        inputs = tokenizer([prompt] * samples, return_tensors="pt")
        ids = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=maze.MAX_MOVES + 1)
        entropy = torch.special.entr(model(ids).logits[:, 1:].softmax(dim=-1)).sum(dim=-1)
        routes = tokenizer.batch_decode(ids[:, 2:], skip_special_tokens=True)
        verdicts += [maze.is_right(prompt, route) for route in routes]
        right = {route: row for route, row in zip(routes, entropy, strict=True) if maze.is_right(prompt, route)}
        distinct.append(len(right))
        for route, row in right.items():
            forks = maze.forks(prompt, route)
            peaks_at_fork.append(forks[row[: len(route)].argmax()])
            for fork, value in zip(forks, row.tolist(), strict=False):
                entropies[fork].append(value)
    groups = torch.tensor(verdicts).view(-1, GROUP)
    at_forks, elsewhere = entropies[True], entropies[False]
    return {
        "accuracy": fmean(verdicts),
        "all_wrong": fmean((~groups.any(dim=1)).tolist()),
        "all_right": fmean(groups.all(dim=1).tolist()),
        "distinct_right": fmean(distinct),
        "solved_in_several_ways": fmean(count > 1 for count in distinct),
        "fork_share": len(at_forks) / (len(at_forks + elsewhere) or 1),
        "entropy_at_forks": fmean(at_forks) if at_forks else None,
        "entropy_elsewhere": fmean(elsewhere) if elsewhere else None,
        "peak_at_fork": fmean(peaks_at_fork) if peaks_at_fork else None,
    }
