# A Qwen3-MoE of 2.9 billion parameters, of which a token uses 0.5 billion. On 8 GPUs a step has a million tokens.
extends: lm-125m

model_config:
  model_type: qwen3_moe
  vocab_size: 49152
  num_hidden_layers: 28
  hidden_size: 1024
  num_attention_heads: 16
  num_key_value_heads: 4
  head_dim: 64
  num_experts: 64
  num_experts_per_tok: 8
  moe_intermediate_size: 512
  norm_topk_prob: true
  output_router_logits: true
  router_aux_loss_coef: 0.01
  rope_theta: 100000.0
  tie_word_embeddings: true
max_length: 4096

per_device_train_batch_size: 1
per_device_eval_batch_size: 1
gradient_accumulation_steps: 32
learning_rate: 1.5e-3
