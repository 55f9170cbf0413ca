# The paper's small scale. docs/paper.md maps its tables to these files.
model_name_or_path: Qwen/Qwen3-1.7B-Base
dataset_name: math
prompt_template: base
output_dir: runs/paper/qwen3_1.7b_math
method: zvp
zvp_alpha: 0.1
zvp_entropy_peak: response  # the paper's exact formula

# 512 prompts a rollout batch, and 32 an update. On N processes, divide gradient_accumulation_steps by N.
num_generations: 8
generation_batch_size: 4096
per_device_train_batch_size: 4
gradient_accumulation_steps: 64
num_train_epochs: 3
max_completion_length: 4096
temperature: 1.0
top_p: 1.0

loss_type: dapo
epsilon: 0.2
epsilon_high: 0.28
delta: 3.0  # verl's dual clip
beta: 0.0

learning_rate: 3.0e-6
lr_scheduler_type: cosine
warmup_steps: 64  # 4 rollout batches of 16 updates
weight_decay: 0.01
max_grad_norm: 1.0
dtype: float32
bf16: true

use_vllm: true
vllm_mode: colocate
vllm_max_model_length: 6144

logging_steps: 1
save_steps: 32
save_total_limit: 2
