compute_environment: LOCAL_MACHINE
num_machines: 1
num_processes: 2  # override with --num_processes
mixed_precision: bf16
distributed_type: MULTI_GPU
