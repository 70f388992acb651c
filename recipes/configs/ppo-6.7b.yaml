extends: ppo-1.3b
num_hidden_layers: 32
hidden_size: 4096
num_attention_heads: 32
output_dir: runs/ppo-6.7b

num_rollouts: 16
chunk_size: 16
per_device_train_batch_size: 4
gradient_accumulation_steps: 1

on_gpu:
  deepspeed: zero1
