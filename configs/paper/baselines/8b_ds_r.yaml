extends: ../qwen3_8b_dapo.yaml
output_dir: runs/paper/8b_ds_r
method: ds
max_rollouts: 827392  # the paper's run used more than GRPO's 540,672
