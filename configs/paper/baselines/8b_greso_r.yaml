extends: ../qwen3_8b_dapo.yaml
output_dir: runs/paper/8b_greso_r
method: greso
max_rollouts: 540672
