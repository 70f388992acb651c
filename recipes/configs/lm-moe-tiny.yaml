# lm-tiny with a mixture of experts for each MLP.
extends: lm-tiny

model_config:
  model_type: qwen3_moe
  vocab_size: 1024
  num_hidden_layers: 2
  hidden_size: 128
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 32
  num_experts: 8
  num_experts_per_tok: 2
  moe_intermediate_size: 192
  norm_topk_prob: true
  output_router_logits: true
  router_aux_loss_coef: 0.01
  tie_word_embeddings: true
