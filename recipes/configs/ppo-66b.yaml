extends: ppo-1.3b
num_hidden_layers: 64
hidden_size: 9216
num_attention_heads: 72
tensor_parallel_size: 8
num_layers_unfrozen: 32
output_dir: runs/ppo-66b

num_rollouts: 32
chunk_size: 32
per_device_train_batch_size: 2
gradient_accumulation_steps: 16
