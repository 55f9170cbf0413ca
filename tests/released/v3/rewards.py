def even_start(completion_ids, **_):
    return [float(ids[0] % 2 == 0) for ids in completion_ids]


def has_parity(completion_ids, parity, **_):
    return [float(ids[0] % 2 == int(wanted)) for ids, wanted in zip(completion_ids, parity, strict=True)]


def is_short(completions, **_):
    return [1 / (1 + len(messages[-1]["content"])) for messages in completions]
