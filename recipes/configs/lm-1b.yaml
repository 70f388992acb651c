# A Qwen3 of 1.0 billion parameters. On 8 GPUs a step has a million tokens.
extends: lm-125m

model_config:
  model_type: qwen3
  vocab_size: 49152
  num_hidden_layers: 20
  hidden_size: 2048
  intermediate_size: 5632
  num_attention_heads: 16
  num_key_value_heads: 8
  head_dim: 128
  rope_theta: 100000.0
  tie_word_embeddings: true
max_length: 4096

per_device_train_batch_size: 4
per_device_eval_batch_size: 4
gradient_accumulation_steps: 8
learning_rate: 1.5e-3
