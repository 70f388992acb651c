# Under a million parameters, and 2,000 steps of 12 x 64 characters.
recipe: pretrain_rwkv7

num_hidden_layers: 4
hidden_size: 128
max_length: 64

per_device_train_batch_size: 12
max_steps: 2000
optim: muon
optim_args: output_rate_scale=0.5
learning_rate: 3.0e-3
final_learning_rate: 3.0e-5
warmup_steps: 20
weight_decay: 0.1
eval_strategy: "no" # The benchmark holds out the last 10% itself.

on_gpu:
  bf16: true
  torch_compile: true
