"""What is a secret, and what only looks like one."""

import pytest

from trl_zvp.redaction import without_secrets


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"hub_token": "S", "seed": 1}, {"seed": 1}),
        ({"model_init_kwargs": {"token": "S", "dtype": "auto"}}, {"model_init_kwargs": {"dtype": "auto"}}),
        ({"env": {"ANYTHING": "S"}, "headers": {"Authorization": "S", "X-Api-Key": "S"}}, {"headers": {}}),
        ("Can't reach http://me:S@x@host:8000/v1.", "Can't reach http://***@host:8000/v1."),
        ("https://host/a.csv?v=2&X-Amz-Signature=S&key=S", "https://host/a.csv?v=2&X-Amz-Signature=***&key=***"),
        (["r.py:judge(k=2, api_key='S\\'S')"], ["r.py:judge(k=2, api_key='***')"]),
        (
            'r.judge(options={"password": "S"}, url="h://u:S@x")',
            'r.judge(options={"password": "***"}, url="h://***@x")',
        ),
        (["--hub_token", "S", "--seed", "1", "--hub-token=S", "--hub_tok", "S", "--bf16"], ["--seed", "1", "--bf16"]),
        (["--model_init_kwargs", '{"token": "S"}'], ["--model_init_kwargs", '{"token": "***"}']),
        (f"r.judge('sk-{'a' * 30}')", "r.judge('***')"),
    ],
)
def test_a_secret_is_left_behind(given, expected):
    assert without_secrets(given) == expected


def test_all_else_stays():
    settings = {
        "generation_kwargs": {"eos_token": "<e>", "eos_token_id": [1], "max_new_tokens": 5, "stop": ["a@b"]},
        "system_prompt": "The password='fish' opens http://a:b@c.",
        "reward_funcs": ["r.py:field(answer_key='total', end_token='<e>')"],
        "dataset_name": "https://host/@user/a.csv?revision=2",
        "pack_tokens": True,
    }
    assert without_secrets(settings) == settings
