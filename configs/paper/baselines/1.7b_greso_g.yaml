extends: ../qwen3_1.7b_math.yaml
output_dir: runs/paper/1.7b_greso_g
method: greso
