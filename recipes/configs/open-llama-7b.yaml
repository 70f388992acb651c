# The published size, with the original's pretraining settings counted in optimizer steps.
recipe: pretrain_open_llama

vocab_size: 68762
num_hidden_layers: 32
hidden_size: 4096
intermediate_size: 11008
num_attention_heads: 32
initializer_range: 0.01
hidden_dropout_prob: 0.1
attention_dropout_prob: 0.1
use_stable_embedding: false
shared_input_output_embedding: false
max_length: 2048

streaming: true
per_device_train_batch_size: 2
per_device_eval_batch_size: 2
gradient_accumulation_steps: 12
max_steps: 41667
learning_rate: 2.0e-4
lr_scheduler_type: cosine
warmup_steps: 167
adam_beta2: 0.95
weight_decay: 0.1

logging_steps: 5
eval_steps: 500
save_steps: 1000
save_total_limit: 2

on_gpu:
  bf16: true
  torch_compile: true
