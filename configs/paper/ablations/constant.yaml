extends: ../qwen3_1.7b_math.yaml
output_dir: runs/paper/constant
zvp_shaping: constant
