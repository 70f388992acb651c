# RWKV-4's original character-level recipe. Its batch of 12 is over all devices, so divide it by their number.
recipe: pretrain_rwkv

num_hidden_layers: 6
hidden_size: 512
head_qk_dim: 256
max_length: 1024

per_device_train_batch_size: 12
per_device_eval_batch_size: 12
samples_per_epoch: 10000
num_train_epochs: 500
learning_rate: 8.0e-4
final_learning_rate: 1.0e-5
adam_beta1: 0.9
adam_beta2: 0.99
adam_epsilon: 1.0e-8
weight_decay: 0.0
max_grad_norm: 1.0

logging_steps: 50
eval_strategy: epoch
save_every_epochs: 10
save_total_limit: null

on_gpu:
  bf16: true
  tf32: true
  torch_compile: true
