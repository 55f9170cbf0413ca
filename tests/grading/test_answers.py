"""Verdicts. All cases here and in cases.jsonl are model-written and model-labelled."""

import json
import random
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from trl_zvp import InputError, math_reward

CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text().splitlines()]


def score(gold, completion):
    return math_reward([completion], [gold])[0]


@pytest.mark.parametrize("case", CASES, ids=[case["kind"] for case in CASES])
def test_reported_kinds_of_fault(case):
    assert score(case["gold"], case["completion"]) == case["expected"]


def pairs(table):
    return [tuple(side.strip() for side in line.split(" ~ ")) for line in table.strip().splitlines()]


SAME = pairs(r"""
    \frac{1}{3^{70}} ~ 3^{-70}
    \frac{1}{2004!} ~ \frac{1}{2004 \cdot 2003!}
    k=5,6,7 ~ 7,6,5
    k=5,6,7 ~ k=7, 5, 6
    x=1, x=2 ~ 2, 1
    1, 2 ~ x=1 \text{ or } x=2
    5 ~ x = 5
    x=5 ~ 5
    y=2x+3 ~ 2x-y+3=0
    x+y=3 ~ x+y-3=0
    4 ~ x=2+2=4
    4 ~ 2 \text{ apples} + 2 \text{ apples} = 4 \text{ apples}
    4 ~ 240 \text{ minutes} = 4 \text{ hours}
    3.33 ~ \frac{10}{3}=3.33
    25 ~ \frac{1}{4}=25\%
    30 ~ \frac{\pi}{6}=30^\circ
    5 ~ 101_2=5
    x^2+y^2=4 ~ 2x^2+2y^2-8=0
    5x - 7y + 11z + 4 = 0 ~ -5x+7y-11z-4=0
    58 ~ \textbf{58}
    -3.5 ~ \text{-3.5}
    58 ~ \mathbf{58}
    1200 ~ \text{1,200}
    58 ~ \text{58 apples}
    \pi ~ 3.141592653589793
    \frac{1}{3} ~ 0.3333333
    \frac{\sqrt{2}}{2} ~ 0.70710678
    \frac{\sqrt{3}}{3} ~ \frac{1}{\sqrt3}
    1234567 ~ 1{,}234{,}567
    1234567 ~ 1\,234\,567
    1234.5 ~ 1,234.50
    1,000 ~ 1000
    58,500 ~ 58500
    100,200 ~ 200, 100
    11,\! 111,\! 111,\! 100 ~ 11111111100
    \$32,\!348 ~ 32348
    14 ~ 14\,\mathrm{cm}^2
    14 ~ 14 \text{ square units}
    14 ~ 14 \text{ km/h}
    14 ~ 14\ \mathrm{m}/\mathrm{s}
    14 ~ 14 cm
    14 ~ 14 apples
    14 ~ 14\text{ m}
    864 \mbox{ inches}^2 ~ 864
    \frac{270}7\text{ degrees} ~ \frac{270}{7}
    2\pi ~ 2\pi \text{ cm}
    65^\circ ~ 65
    65 ~ 65°
    65 ~ 65^{\circ}\text{C}
    (45^{\circ}, 60^{\circ}) ~ (45, 60)
    18 ~ \$18.00
    18 ~ €18
    35\% ~ 35
    35 ~ 35\%
    35\% ~ 0.35
    62.5% ~ 62.5\%
    62.5\% ~ 62.5
    12.5 ~ 12.5\%
    007 ~ 7
    7 ~ 007
    0.50 ~ \frac12
    .5 ~ 1/2
    -1./3 ~ -\frac{1}{3}
    (-\infty, 2) \cup (3, \infty) ~ (3,\infty)\cup(-\infty,2)
    x \in [-2,7] ~ [-2, 7]
    (2, \infty) ~ x > 2
    k \geqslant 2 ~ k \ge 2
    (1,2),(3,4) ~ (3,4), (1,2)
    1 \pm \sqrt{19} ~ 1+\sqrt{19}, 1-\sqrt{19}
    \begin{pmatrix} 1/5 \\ -18/5 \end{pmatrix} ~ \begin{bmatrix} 0.2 \\ -\frac{18}{5} \end{bmatrix}
    \text{Tuesday} ~ tuesday
    Evelyn ~ \text{Evelyn}
    \text{(C)} ~ C
    C ~ \textbf{(C)}
    xy ~ yx
    2xy ~ 2 y x
    5t ~ 5 t
    \frac 59 ~ \dfrac{5}{9}
    11\sqrt2 ~ \sqrt{242}
    137 \frac{1}{2} ~ 137.5
    -2\frac{1}{3} ~ -\frac{7}{3}
    \frac{7}{3} ~ 2 1/3
    1e-5 ~ 0.00001
    1e5 ~ 100000
    4.5e33 ~ 4.5 \cdot 10^{33}
    6.1e23 ~ 0.61\times10^{24}
    2.88e-19 ~ 2.88 \times 10^{-19} \text{ J}
    2.5 \times 10^{-7} ~ 2.5E-7
    0.0000002 ~ 2\times 10^{-7}
    0.0000002 ~ \frac{1}{5000000}
    0 ~ 0.0
    0 ~ \sqrt{8}-2\sqrt{2}
    6 - 5i ~ -5i+6
    -4 ~ −4
    2\sqrt{3} ~ 2√3
    x^2 ~ x²
    \frac{3}{2} ~ 1½
    52_8 ~ 52_{8}
    10^{1000} ~ 100^{500}
    \frac{1}{2} ~ \boxed{0.5}
""")  # noqa: RUF001

DIFFERENT = pairs(r"""
    \frac{1}{2^{99}} ~ \frac{1}{2^{98}}
    \frac{1}{2004!} ~ \frac{1}{2006!}
    2^{-80} ~ 0
    2^{-80} ~ -2^{-80}
    x=\frac{1}{3^{70}} ~ \frac{1}{3^{71}}
    (1, 3^{-70}) ~ (1, 3^{-71})
    \frac{x}{3^{70}} ~ \frac{x}{3^{71}}
    1+3^{-70} ~ 1+3^{-71}
    0.0000002 ~ -0.0000002
    0.0000002 ~ 0
    0.000012 ~ 0.0000124
    3.89e-10 ~ 3.88e-10
    1e-5 ~ 1e-6
    4.5e33 ~ 4.6e33
    2^{3000} ~ 2^{3000}+1
    123456789012345678 ~ 123456789012345679
    n=1,2,3 ~ n=1,2
    n=1,2,3 ~ 3
    x=1, y=2 ~ x=2, y=1
    x=5 ~ y=6
    y=2x+3 ~ y=2x-3
    3x+6y-5=0 ~ 0
    4 ~ 3=4
    4 ~ 2+3=4
    4 ~ x=3=4
    4 ~ 3 \text{ apples} = 4 \text{ apples}
    4 ~ 3 apples = 4 apples
    4 km ~ 1 \text{ km} + 1 \text{ km} = 4 \text{ km}
    4 ~ 3 \text{ cm}^2=4 \text{ cm}^2
    1, 4 ~ 1, 3=4
    cat ~ act
    \sqrt{23} ~ 4.8
    (4,-1) ~ (-1,4)
    (1,2) ~ (2,1)
    (1,2,3) ~ (3,2,1)
    (1,2),(3,4) ~ (2,1),(4,3)
    [2,9) ~ [2,9]
    [2,9) ~ (2,9)
    \{2,5,11\} ~ \{2,5\}
    5 ~ 5m
    5 ~ 5 s
    5 ~ 5ab
    2h ~ 2
    5 ~ 5 \text{ million}
    5 ~ 5\pi
    5 ~ 5!
    8 ~ 3, 8
    8 ~ 3 \text{ or } 8
    8 ~ 8 \text{ or 3}
    8 ~ \pm 8
    8 ~ \text{not } 8
    8 ~ 3 8
    6 ~ 2 3
    35\% ~ 36\%
    \text{listen} ~ \text{silent}
    east ~ seat
    \text{no} ~ \text{on}
    \text{(C)} ~ \text{(B)}
    234 ~ 1,234
    52_8 ~ 52_9
    \begin{pmatrix} 1 & 4 \\ 0 & 6 \end{pmatrix} ~ \begin{pmatrix} 1 & 0 \\ 4 & 6 \end{pmatrix}
    2\frac{1}{3} ~ \frac{2}{3}
    7 ~ \frac{7}{0}
""")


@pytest.mark.parametrize(("gold", "answer"), SAME)
def test_the_same_answer(gold, answer):
    assert score(gold, f"So it is $\\boxed{{{answer}}}$.") == 1


@pytest.mark.parametrize(("gold", "answer"), DIFFERENT)
def test_another_answer(gold, answer):
    assert score(gold, f"So it is $\\boxed{{{answer}}}$.") == 0


@pytest.mark.parametrize(
    "completion",
    [
        "**Answer:** 8",
        "**Answer**: $8$.",
        "**Final Answer: 8**",
        "### Final answer:\n\n\\[\n8\n\\]",
        "answer: *8*",
        "Answer: __8__",
        "Answer: `8`",
        "Answer: 8 apples.",
        "Answer: \\(x = 8\\)\nI checked it 3 times.",
        "Answer: The answer is 8.",
        "Answer: There are 8 apples.",
        "Final Answer: The final answer is $8$. I hope it is correct.",
        "Answer: 3\nNo, that misses five cases.\nAnswer: 8",
        "\\boxed{3} was wrong.\nAnswer: 8",
        "Answer: \\boxed{8}",
        "\\boxed{\\text{Answer: } 8}",
        "\\boxed{8} \\boxed{8.0}",
        "$\\boxed 8$",
        "\\fbox{8}",
        "\\boxed{ 8 }\r\n",
        "\\boxed{3}</think>\\boxed{8}",
        "<answer>8</answer>",
        "<answer>\nThe answer is $8$.\n</answer>",
        "<answer>So $x = \\boxed{8}$.</answer>",
        "\\boxed{3} is a first guess. <answer>8</answer>",
        "<answer>3</answer> misses five cases, so \\boxed{8}",
        "\\boxed{8}\nTo verify this answer: 8 + 2 = 10, and no case is left.",
        "\\boxed{8}\n\n**Final answer:** She has 8 apples left after 3 days.",
        "\\boxed{8}\nAnswer: as shown above.",
        "\\boxed{3}\nThe correct answer: 8",
        [{"role": "assistant", "content": "\\boxed{8}"}],
        [{"role": "assistant", "content": [{"type": "text", "text": "\\boxed{8}"}]}],
        [{"role": "assistant"}, {"role": "tool", "content": "3"}, {"role": "assistant", "content": "\\boxed{8}"}],
    ],
)
def test_ways_to_give_an_answer(completion):
    assert score("8", completion) == 1


@pytest.mark.parametrize(
    "completion",
    [
        "It is 8.",
        "\\boxed{8}, \\boxed{3}",
        "\\boxed{3} or maybe \\boxed{8}",
        "$x=\\boxed{3}$ or $x=\\boxed{8}$",
        "\\(\\boxed{3}\\) \\text{ or } \\(\\boxed{8}\\)",
        "- \\boxed{3}\n- \\boxed{8}",
        "1. \\boxed{3}\n2. \\boxed{8}",
        "\\boxed{8} \\boxed{3} \\boxed{8}",
        "\\boxed{3}" + " " * 500 + "\\boxed{8}",
        "Answer: 3 or 8",
        "Answer: It is 3, or perhaps it is 8",
        "Answer: It is not 8",
        "Answer: It is more than 8",
        "Answer: 3\nAnswer: 8",
        "Answer:",
        "\\boxed{8} but really \\boxed{3",
        "<think>\\boxed{8}",
        "<answer>3</answer> or <answer>8</answer>",
        "\\boxed{8} <answer>3</answer>",
        "<answer></answer>",
        "<think><answer>8</answer></think>",
        "\\boxed{8}\nAnswer: 3",
        "\\boxed{8}\nAnswer: She keeps 3 apples.",
        "\\boxed{8}\nAnswer: She keeps three apples.",
        "\\boxed{8}\nAnswer: There is no solution.",
        "\\boxed{8}\nAnswer: It is 8 or maybe 3.",
        "\\boxed{8}\nLet me check the answer: it is wrong.",
        "<think>\\boxed{8}</think>",
        [{"role": "assistant", "content": None}, {"role": "tool", "content": "\\boxed{8}"}],
        None,
    ],
)
def test_no_single_right_answer(completion):
    assert score("8", completion) == 0


RECORDS = [{"style": "rule", "ground_truth": "8"}, {"result": 8}, np.array([8]), np.float32(8), Fraction(16, 2)]


@pytest.mark.parametrize(
    "gold", [8, 8.0, ["8"], "So $x=\\boxed{8}$.", "3+5=8\n#### 8", " $8$ ", "8 (apples)", *RECORDS]
)
def test_forms_of_gold(gold):
    assert score(gold, "\\boxed{8}") == 1


@pytest.mark.parametrize(
    "gold",
    [
        None,
        float("nan"),
        " ",
        "$$",
        "\\text{}",
        [],
        {"low": 8, "high": 9},
        "\\frac{1}{",
        "\\frac{}{}",
        "?",
        "We add the two numbers and so we find that it is 8.",
    ],
)
def test_unreadable_gold(gold):
    assert score(gold, "\\boxed{8}") is None


def test_the_word_between_boxed_conditions_counts():
    completions = [f"$\\boxed{{x>1}}$ {word} $\\boxed{{x<4}}$" for word in ("and", "or")]
    assert math_reward(completions, ["(1,4)"] * 2) == [1, 0]


def test_a_sentence_after_a_boxed_word():
    endings = ["It falls on a Monday, a week later.", "It is Tuesday"]
    assert math_reward([f"\\boxed{{\\text{{Monday}}}}\nAnswer: {end}" for end in endings], ["Monday"] * 2) == [1, 0]


def test_small_float_gold():
    assert math_reward(["\\boxed{2 \\times 10^{-7}}", "\\boxed{0}"], [2e-7, 2e-7]) == [1, 0]


def test_lengths_must_match():
    with pytest.raises(InputError, match="one solution for each of the 2"):
        math_reward(["a", "b"], ["1"])


def test_random_fractions_in_several_spellings():
    rng = random.Random(0)
    for _ in range(25):
        p, q, k = rng.randint(-999, 999), rng.randint(2, 999), rng.randint(2, 9)
        answers = [f"{p}/{q}", f"\\dfrac{{{p * k}}}{{{q * k}}}", f"{p / q:.12f}", f"{p + 1}/{q}"]
        assert math_reward([f"\\boxed{{{a}}}" for a in answers], [f"\\frac{{{p}}}{{{q}}}"] * 4) == [1, 1, 1, 0]
