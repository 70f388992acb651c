extends: ppo-1.3b
num_hidden_layers: 44
hidden_size: 6144
num_attention_heads: 64
tensor_parallel_size: 4
output_dir: runs/ppo-20b

num_rollouts: 16
chunk_size: 16
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
