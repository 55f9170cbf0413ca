from tests.support import settings
from trl_zvp import ZVPConfig, ZVPTrainer, load_problems


def odd_start(completion_ids, **_):
    return [float(ids[0] % 2) for ids in completion_ids]


def build_trainer(output_dir, **changes):
    args = ZVPConfig(**settings(output_dir, **{"max_steps": 2} | changes))
    train, held_out = (load_problems(name, template="Q: {problem} A:") for name in ("sums.csv", "held_out.csv"))
    return ZVPTrainer("model", odd_start, args, train, held_out)
