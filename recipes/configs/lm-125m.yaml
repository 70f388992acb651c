# A Qwen3 of 126 million parameters. On 8 GPUs a step has half a million tokens.
recipe: pretrain_lm

model_config:
  model_type: qwen3
  vocab_size: 32768
  num_hidden_layers: 16
  hidden_size: 768
  intermediate_size: 2048
  num_attention_heads: 12
  num_key_value_heads: 4
  head_dim: 64
  tie_word_embeddings: true
zero_output_projections: true
max_length: 2048

per_device_train_batch_size: 16
per_device_eval_batch_size: 16
gradient_accumulation_steps: 2
num_train_epochs: 1
optim: muon
learning_rate: 3.0e-3
lr_scheduler_type: warmup_stable_decay
warmup_steps: 0.01
adam_beta1: 0.9
adam_beta2: 0.95
weight_decay: 0.1

logging_steps: 10
eval_steps: 500
save_steps: 1000
save_total_limit: null # A cooldown may branch from any checkpoint.

on_gpu:
  bf16: true
  torch_compile: true
