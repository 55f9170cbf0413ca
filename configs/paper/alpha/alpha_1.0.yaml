extends: ../qwen3_1.7b_math.yaml
output_dir: runs/paper/alpha_1.0
zvp_alpha: 1.0
