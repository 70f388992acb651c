# accelerate launch --config_file fsdp.yaml --num_processes N SCRIPT
# FSDP2, with one process for each GPU, or on a machine without any, N processes on the CPU. Precision is the script's flag.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
machine_rank: 0
mixed_precision: "no"
use_cpu: false
fsdp_config:
  fsdp_version: 2
  # hybrid_shard, in place of true, shards within each machine and keeps a copy on every one.
  fsdp_reshard_after_forward: true
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  # FULL_STATE_DICT also gathers an ordinary model into every checkpoint. The final model is always ordinary.
  fsdp_state_dict_type: SHARDED_STATE_DICT
  fsdp_offload_params: false
  fsdp_activation_checkpointing: false
