# A 4B model in 4 bits, for one GPU of 16 GB. It needs the `qlora` extra. The memory is an estimate.
extends: lora_16gb.yaml
model_name_or_path: Qwen/Qwen3-4B-Base
output_dir: runs/qlora-16gb

load_in_4bit: true
use_bnb_nested_quant: true
