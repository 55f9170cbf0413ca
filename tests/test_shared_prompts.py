import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support import tiny_model
from trl_zvp.shared_prompts import can_share_prompts, shared_hidden_states


def batch(prompt_of_row):
    generator = torch.Generator().manual_seed(0)
    prompts = torch.randint(3, 90, (8, 24), generator=generator)[prompt_of_row]
    ids = torch.cat([prompts, torch.randint(3, 90, (len(prompts), 5), generator=generator)], dim=1)
    mask = torch.ones_like(ids)
    for row, prompt in enumerate(prompt_of_row):
        mask[row, : 2 * prompt] = 0
        mask[row, 29 - row % 6 :] = 0
    return ids * mask, mask


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
def test_states_and_gradients_are_those_of_separate_rows(model_type):
    model, (ids, mask) = tiny_model(model_type).double(), batch([0, 1, 0, 2, 1, 0, 1, 0])
    assert can_share_prompts(model)

    def with_gradients(hidden):
        real = hidden[mask.bool()]
        return real, torch.autograd.grad(real.sin().sum(), list(model.model.parameters()))

    shared = with_gradients(shared_hidden_states(model.model, ids, mask, 24, 32))
    torch.testing.assert_close(shared, with_gradients(model.model(ids, mask).last_hidden_state), rtol=1e-5, atol=1e-4)


def test_different_prompts_are_left_apart():
    assert shared_hidden_states(tiny_model().model, *batch(list(range(8))), 24, 32) is None


def test_models_for_which_sharing_would_change_the_result():
    dropout = get_peft_model(tiny_model(), LoraConfig(target_modules=["q_proj"], lora_dropout=0.1)).get_base_model()
    window = tiny_model(use_sliding_window=True, sliding_window=4, max_window_layers=0)
    assert not any(map(can_share_prompts, [dropout, window, tiny_model(attention_dropout=0.1), tiny_model("gemma2")]))
