extends: qwen3_1.7b_math.yaml
output_dir: runs/paper/qwen3_1.7b_numina
dataset_name: numinamath-cot
max_problems: 20000
