extends: ../qwen3_1.7b_math.yaml
output_dir: runs/paper/alpha_0.2
zvp_alpha: 0.2
