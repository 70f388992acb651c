# The defaults of pretrain_baichuan.py, which --config and flags override: a minute or two on a laptop.
recipe: pretrain_baichuan
default_preset: true

vocab_size: 1024
num_hidden_layers: 2
hidden_size: 128
intermediate_size: 352
num_attention_heads: 4
max_length: 256

per_device_train_batch_size: 4
per_device_eval_batch_size: 4
max_steps: 500
learning_rate: 3.0e-3
lr_scheduler_type: cosine
warmup_steps: 0.05
adam_beta2: 0.95
weight_decay: 0.1

logging_steps: 10
logging_first_step: true
eval_strategy: steps
eval_steps: 0.1
save_steps: 250
save_total_limit: 2

on_gpu:
  bf16: true
  torch_compile: true
