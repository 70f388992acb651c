# A Qwen3 of 366 million parameters. On 8 GPUs a step has half a million tokens.
extends: lm-125m

model_config:
  model_type: qwen3
  vocab_size: 49152
  num_hidden_layers: 28
  hidden_size: 1024
  intermediate_size: 2816
  num_attention_heads: 16
  num_key_value_heads: 4
  head_dim: 64
  tie_word_embeddings: true

learning_rate: 2.0e-3
