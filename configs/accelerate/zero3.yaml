compute_environment: LOCAL_MACHINE
num_machines: 1
num_processes: 2  # override with --num_processes
mixed_precision: bf16
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  gradient_accumulation_steps: auto
  zero3_init_flag: true
  zero3_save_16bit_model: true
