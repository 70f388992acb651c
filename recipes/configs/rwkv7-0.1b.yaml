# The published 0.1B model, with the rates of RWKV-LM's Pile recipe. On 8 GPUs a step has that recipe's 240 rows.
recipe: pretrain_rwkv7

vocab_size: 65536
num_hidden_layers: 12
hidden_size: 768
decay_low_rank_dim: 64
a_low_rank_dim: 64
v_low_rank_dim: 32
gate_low_rank_dim: 128
max_length: 4096

per_device_train_batch_size: 6
per_device_eval_batch_size: 6
gradient_accumulation_steps: 5
num_train_epochs: 1
learning_rate: 8.0e-4
final_learning_rate: 3.0e-5
weight_decay: 0.1

eval_steps: 500
save_steps: 1000

on_gpu:
  bf16: true
  tf32: true
  torch_compile: true
