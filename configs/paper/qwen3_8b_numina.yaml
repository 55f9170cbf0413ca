extends: qwen3_8b_dapo.yaml
output_dir: runs/paper/qwen3_8b_numina
dataset_name: numinamath-cot
max_problems: 20000
