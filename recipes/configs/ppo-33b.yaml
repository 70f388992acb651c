# The name is that of the original benchmark. These sizes make 30.0B parameters.
extends: ppo-1.3b
num_hidden_layers: 48
hidden_size: 7168
num_attention_heads: 56
tensor_parallel_size: 8
output_dir: runs/ppo-33b

num_rollouts: 32
chunk_size: 32
per_device_train_batch_size: 4
gradient_accumulation_steps: 8
