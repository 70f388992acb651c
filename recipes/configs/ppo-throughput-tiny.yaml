# Runs the code of the throughput presets in seconds on a laptop.
extends: ppo-1.3b
num_hidden_layers: 2
hidden_size: 64
num_attention_heads: 4
vocab_size: 256
reward_layers: 1
reward_width: 64
output_dir: runs/ppo-throughput-tiny

seq_length: 32
max_new_tokens: 16
min_new_tokens: 16
num_prompts: 64
num_rollouts: 16
chunk_size: 16
per_device_train_batch_size: 4
gradient_accumulation_steps: 2
