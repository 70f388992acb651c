# The defaults of pretrain_lm.py, which --config and flags override: a minute or two on a laptop.
recipe: pretrain_lm
default_preset: true

model_config:
  model_type: qwen3
  vocab_size: 1024
  num_hidden_layers: 2
  hidden_size: 128
  intermediate_size: 384
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 32
  tie_word_embeddings: true
zero_output_projections: true
max_length: 256

per_device_train_batch_size: 8
per_device_eval_batch_size: 8
max_steps: 200
optim: muon
learning_rate: 1.0e-2
lr_scheduler_type: warmup_stable_decay
warmup_steps: 0.05
adam_beta1: 0.8
adam_beta2: 0.95
weight_decay: 0.1

logging_steps: 10
logging_first_step: true
eval_strategy: steps
eval_steps: 0.1
save_steps: 100
save_total_limit: 2

on_gpu:
  bf16: true
  torch_compile: true
