# LoRA for one GPU of 80 GB, with vLLM on the same card. The memory is an estimate: see docs/performance.md.
extends: lora_24gb.yaml
model_name_or_path: Qwen/Qwen3-8B-Base
dataset_name: dapo-math-17k
output_dir: runs/lora-80gb

gradient_accumulation_steps: 32
generation_batch_size: 512
max_completion_length: 4096
vllm_max_model_length: 6144
