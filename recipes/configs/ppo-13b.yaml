extends: ppo-1.3b
num_hidden_layers: 40
hidden_size: 5120
num_attention_heads: 40
tensor_parallel_size: 2
output_dir: runs/ppo-13b

num_rollouts: 16
chunk_size: 16
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
