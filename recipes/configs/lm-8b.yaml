# Qwen3-8B's layers, with 8.0 billion parameters. On 64 GPUs a step has four million tokens.
# With 80 GiB on each GPU, give --fsdp.
extends: lm-125m

model_config:
  model_type: qwen3
  vocab_size: 131072
  num_hidden_layers: 36
  hidden_size: 4096
  intermediate_size: 12288
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  rope_theta: 500000.0
  tie_word_embeddings: false
max_length: 4096

per_device_train_batch_size: 1
per_device_eval_batch_size: 1
gradient_accumulation_steps: 16
learning_rate: 5.0e-4
