# The defaults of pretrain_rwkv7.py, which --config and flags override: a minute or two on a laptop.
recipe: pretrain_rwkv7
default_preset: true

num_hidden_layers: 2
hidden_size: 128
max_length: 64

per_device_train_batch_size: 16
per_device_eval_batch_size: 16
max_steps: 500
learning_rate: 3.0e-3
final_learning_rate: 3.0e-4
warmup_steps: 10
adam_beta1: 0.9
adam_beta2: 0.99
adam_epsilon: 1.0e-18
weight_decay: 0.1
max_grad_norm: 1.0

logging_steps: 10
logging_first_step: true
eval_strategy: steps
eval_steps: 0.1
save_steps: 250
save_total_limit: 2

on_gpu:
  bf16: true
  torch_compile: true
