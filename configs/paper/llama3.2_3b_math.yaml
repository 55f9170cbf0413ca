extends: qwen3_1.7b_math.yaml
output_dir: runs/paper/llama3.2_3b_math
model_name_or_path: meta-llama/Llama-3.2-3B-Instruct
prompt_template: chat
