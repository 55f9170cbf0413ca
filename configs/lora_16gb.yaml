# LoRA for one GPU of 16 GB. The memory is an estimate: see docs/performance.md.
model_name_or_path: Qwen/Qwen3-1.7B-Base
dataset_name: math
prompt_template: base
output_dir: runs/lora-16gb

use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0.0
lora_target_modules: all-linear
dtype: bfloat16
bf16: true

num_generations: 8
per_device_train_batch_size: 4
gradient_accumulation_steps: 8
# Sample for four updates at once. On a GPU a decoding step takes little longer with more rows.
generation_batch_size: 128
max_completion_length: 1024
learning_rate: 2.0e-5
warmup_steps: 10
max_steps: 300
epsilon_high: 0.28

logging_steps: 1
save_steps: 20
save_total_limit: 2
