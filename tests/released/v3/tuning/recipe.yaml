dataset_name: sums.csv
eval_dataset_name: held_out.csv
prompt_template: 'Q: {problem} A:'
reward_funcs:
- rewards.py:even_start
per_device_train_batch_size: 16
learning_rate: 0.51
lr_scheduler_type: constant
optim: sgd
max_grad_norm: 0.0
bf16: false
logging_steps: 1000.0
disable_tqdm: true
save_strategy: 'no'
use_cpu: true
dataloader_pin_memory: false
num_generations: 4
max_completion_length: 10
shuffle_dataset: false
model_name_or_path: model
method: zvp
zvp_alpha: 0.1
keep_best: true
max_steps: 56
seed: 0
output_dir: tuning/again
