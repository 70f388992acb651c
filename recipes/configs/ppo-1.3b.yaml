# Measures samples per second with a random policy, in the settings of trlX's comparison with DeepSpeed-Chat.
recipe: train_ppo

throughput: true
num_hidden_layers: 24
hidden_size: 2048
num_attention_heads: 16
vocab_size: 50304
output_dir: runs/ppo-1.3b

# A causal LM of about 350M parameters is timed in place of a reward model.
reward_layers: 24
reward_width: 1024
reward_batch_size: 8
park_reward_model: true

seq_length: 512
max_new_tokens: 256
min_new_tokens: 256
num_rollouts: 128
chunk_size: 128
ppo_epochs: 1
init_kl_coef: 0.05
scale_reward: ref

per_device_train_batch_size: 16
learning_rate: 6.0e-5
lr_scheduler_type: cosine
adam_beta1: 0.9
adam_beta2: 0.95
weight_decay: 1.0e-6

logging_steps: 1
eval_strategy: "no"
eval_on_start: false
save_strategy: "no"

on_gpu:
  bf16: true
