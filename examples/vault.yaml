# An agent with a tool and an environment, whose get_reward is the only reward. First run `python examples/vault.py`.
extends: ../configs/lora_16gb.yaml
model_name_or_path: Qwen/Qwen3-0.6B
output_dir: runs/vault

dataset_name: runs/vault_train.jsonl
eval_dataset_name: runs/vault_test.jsonl
prompt_template: Open the vault of {owner}.
chat_template_kwargs: {enable_thinking: false}
tools: [examples/vault.py:lookup]
environment_factory: examples/vault.py:Vault
max_tool_calling_iterations: 3
max_completion_length: 256
max_steps: 52
