extends: ../qwen3_8b_dapo.yaml
output_dir: runs/paper/8b_grpo
method: grpo
