extends: ../qwen3_1.7b_math.yaml
output_dir: runs/paper/no_all_wrong
zvp_negative_weight: 0.0
