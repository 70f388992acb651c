# The published size, with the original script's rows, batch and optimizer. That script's constant rate of 1e-8 learns
# nothing, so the schedule here is a usual one for this size.
recipe: pretrain_baichuan

vocab_size: 64000
num_hidden_layers: 32
hidden_size: 4096
intermediate_size: 11008
num_attention_heads: 32
max_length: 4096

per_device_train_batch_size: 1
per_device_eval_batch_size: 1
num_train_epochs: 1
learning_rate: 3.0e-4
lr_scheduler_type: cosine
warmup_steps: 0.01
adam_beta2: 0.95
weight_decay: 0.1

logging_steps: 16
eval_steps: 4096
save_steps: 4096
save_total_limit: null

on_gpu:
  bf16: true
  torch_compile: true
