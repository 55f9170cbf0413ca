# LoRA for one GPU of 24 GB, with vLLM on the same card. The memory is an estimate: see docs/performance.md.
extends: lora_16gb.yaml
output_dir: runs/lora-24gb

gradient_accumulation_steps: 16
generation_batch_size: 256
max_completion_length: 2048

use_vllm: true
vllm_mode: colocate
vllm_gpu_memory_utilization: 0.5
vllm_max_model_length: 4096
