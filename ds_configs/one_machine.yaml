# accelerate launch --config_file one_machine.yaml --num_processes N SCRIPT [--deepspeed zero2]
# One process for each GPU, or on a machine without any, N processes on the CPU. Precision and sharding are the script's flags.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
machine_rank: 0
mixed_precision: "no"
use_cpu: false
