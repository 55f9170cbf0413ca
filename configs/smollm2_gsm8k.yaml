# A first run that fits a CPU or any GPU: LoRA on a 135M model.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: openai/gsm8k
dataset_config: main
output_dir: runs/smollm2-gsm8k

use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0.0
lora_target_modules: all-linear
merge_adapter_for_sampling: true

num_generations: 8
per_device_train_batch_size: 8
gradient_accumulation_steps: 2
max_completion_length: 128
learning_rate: 1.0e-4
max_steps: 20
activation_checkpointing: false

logging_steps: 1
save_steps: 5
save_total_limit: 2
