"""GRPO and RL-ZVP written from the definitions: float64, full logits, one unpadded response at a time.

Shares no code with the package or with TRL.
"""

import copy
import math
import statistics

import torch

from tests.support import TOKENIZER, weights


def score(model, response, temperature):
    prompt = TOKENIZER(response.prompt)["input_ids"]
    logits = model(torch.tensor([prompt + response.tokens])).logits[0, len(prompt) - 1 : -1]
    log_probs = torch.log_softmax(logits / temperature, dim=-1)
    chosen = [log_probs[t, token] for t, token in enumerate(response.tokens)]
    return chosen, (-(log_probs.exp() * log_probs).sum(-1)).tolist()


def grpo_advantages(group, format_weight):
    def total(r):
        if format_weight is None:
            return r.correctness
        if r.correctness is None and any(other.correctness is not None for other in group):
            return None
        return (r.correctness or 0.0) + format_weight * r.format

    scored = [total(r) for r in group if total(r) is not None]
    if len(scored) < 2:
        return [0.0] * len(group)
    mean, std = statistics.mean(scored), statistics.stdev(scored)
    return [0.0 if total(r) is None else (total(r) - mean) / (std + 1e-4) for r in group]


def rival_advantages(group, rule):
    rewards = [r.correctness for r in group if r.correctness is not None]
    if rule == "right_only":
        return [len(rewards) / sum(rewards) if r.correctness else 0.0 for r in group]
    if rule == "ngrpo":
        mean, scale = statistics.mean([*rewards, 1]), statistics.stdev([*rewards, 1])
    else:
        mean = scale = statistics.mean(rewards)
    return [0.0 if r.correctness is None else (r.correctness - mean) / (scale + 1e-6) for r in group]


def shaped_term(group, response, entropy, t, s):
    if s.get("advantage_rule", "zvp") != "zvp":
        return 0.0
    scored = [r.correctness for r in group if r.correctness is not None]
    if response.correctness is None or len(scored) < 2 or len(set(scored)) > 1:
        return 0.0
    shaping, alpha = s.get("zvp_shaping", "asymmetric"), s.get("zvp_alpha", 0.1)
    if scored[0] > s.get("zvp_reward_threshold", 0.0):
        return alpha * s.get("zvp_positive_weight", 1.0) * (1.0 if shaping == "constant" else entropy[t])
    last = t + 1 if s.get("zvp_entropy_peak", "running") == "running" else len(entropy)
    peak = max(entropy[k] for k in range(last) if response.trained[k])
    size = {"asymmetric": peak - entropy[t], "symmetric": entropy[t], "constant": 1.0}[shaping]
    return -alpha * s.get("zvp_negative_weight", 1.0) * size


def reference_change(model, groups, s, format_weight=None, updates=None, correction=None):
    """The weight change of SGD on the token-level clipped loss, for trainer settings `s`.

    `updates` lists the responses of each update (default: all, `num_iterations` times). `correction(response, t)` is a
    token's importance weight.
    """
    model = copy.deepcopy(model).cpu().double().eval()
    temperature, beta = s.get("temperature", 1.0), s.get("beta", 0.0)
    low, high = 1 - s.get("epsilon", 0.2), 1 + s.get("epsilon_high", s.get("epsilon", 0.2))
    rule, rows = s.get("advantage_rule"), []
    for g in groups:
        advantages = (
            rival_advantages(g, rule) if rule in ("ngrpo", "maxrl", "right_only") else grpo_advantages(g, format_weight)
        )
        rows += [(g, r, a) for r, a in zip(g, advantages, strict=True)]
    everything = [r for _, r, _ in rows]
    tokens = sum(sum(r.trained) for r in everything)
    first = {id(r): [p.item() for p in score(model, r, temperature)[0]] for r in everything}
    before = weights(model)

    for update in updates or [everything] * s.get("num_iterations", 1):
        loss = 0.0
        for group, response, advantage in rows:
            if response not in update:
                continue
            log_probs, entropy = score(model, response, temperature)
            for t in range(len(log_probs)):
                if not response.trained[t]:
                    continue
                a = advantage + shaped_term(group, response, entropy, t, s)
                ratio = (log_probs[t] - first[id(response)][t]).exp()
                weight = correction(response, t) if correction else 1.0
                loss = loss - weight * torch.minimum(ratio * a, ratio.clamp(low, high) * a)
                loss = loss + beta * ratio * (1 / ratio + ratio.log() - 1)
        model.zero_grad()
        (loss / (tokens * len(update) / len(everything))).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter -= s.get("learning_rate", 0.1) * parameter.grad
    assert math.isfinite(weights(model).sum())
    return weights(model) - before
