# On every machine:
#   accelerate launch --config_file several_machines.yaml --num_machines M --num_processes TOTAL \
#     --machine_rank I --main_process_ip ADDRESS_OF_MACHINE_0 SCRIPT [--deepspeed zero3]
# The machines need no SSH between them, but must share the output folder.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"
use_cpu: false
