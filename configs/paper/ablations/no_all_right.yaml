extends: ../qwen3_1.7b_math.yaml
output_dir: runs/paper/no_all_right
zvp_positive_weight: 0.0
