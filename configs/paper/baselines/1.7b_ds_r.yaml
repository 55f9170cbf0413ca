extends: ../qwen3_1.7b_math.yaml
output_dir: runs/paper/1.7b_ds_r
method: ds
max_rollouts: 172032
