# The paper's large scale.
extends: qwen3_1.7b_math.yaml
model_name_or_path: Qwen/Qwen3-8B-Base
dataset_name: dapo-math-17k
output_dir: runs/paper/qwen3_8b_dapo

# On N processes, divide gradient_accumulation_steps by N.
num_generations: 16
generation_batch_size: 8192
per_device_train_batch_size: 2
gradient_accumulation_steps: 256
num_train_epochs: 2
max_completion_length: 8192
vllm_max_model_length: 10240

learning_rate: 1.0e-6
lr_scheduler_type: constant_with_warmup
warmup_steps: 160  # 10 rollout batches of 16 updates

# For 8 GPUs of 80 GB under FSDP2. vLLM's weights take 15.3 GiB, so TRL's 0.3 would leave 7 GiB of cache, or 4 whole
# responses. This leaves about 30 GiB, and vLLM sleeps to give it back for the update. See docs/performance.md.
vllm_gpu_memory_utilization: 0.6
vllm_enable_sleep_mode: true
