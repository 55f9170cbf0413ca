# A task of your own: data, a prompt and a reward. First run `python examples/countdown.py`.
extends: ../configs/lora_16gb.yaml
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
output_dir: runs/countdown

dataset_name: runs/countdown_train.jsonl
eval_dataset_name: runs/countdown_test.jsonl
prompt_template: >-
  Use each of the numbers {nums} once, with + - * / and brackets, to make {target}.
  Think first, then write the expression between <answer> and </answer>.
keep_chat_template: true
reward_funcs: examples/countdown.py:countdown_correct
max_completion_length: 384
