extends: ../qwen3_1.7b_math.yaml
output_dir: runs/paper/alpha_0.05
zvp_alpha: 0.05
