"""Generated two-number sums: a task that needs no download, on which a small model's groups mostly tie."""

import itertools
import random
import re

from datasets import Dataset

from trl_zvp.grading.extract import Completion, completion_text


def arithmetic_problems(seed: int, held_out: int, chat: bool = False) -> tuple[Dataset, Dataset]:
    """Training and held-out problems "What is a+b?", for a and b from 2 to 99. No pair is in both, in either order."""
    rng = random.Random(seed)
    pairs = [rng.sample(pair, 2) for pair in itertools.combinations(range(2, 100), 2)]
    rng.shuffle(pairs)
    rows = []
    for a, b in pairs:
        question = f"What is {a}+{b}?"
        prompt = [{"role": "user", "content": question}] if chat else f"Question: {question}\nAnswer:"
        rows.append({"prompt": prompt, "solution": str(a + b)})
    return Dataset.from_list(rows[held_out:]), Dataset.from_list(rows[:held_out])


def last_number_reward(completions: list[Completion], solution: list[str], **_: object) -> list[float]:
    """1.0 where the last number in the response is the solution. A small model can learn this sooner than a box."""
    numbers = (re.findall(r"-?\d+(?:\.\d+)?", completion_text(completion)) for completion in completions)
    return [float(found[-1:] == [wanted]) for found, wanted in zip(numbers, solution, strict=True)]
