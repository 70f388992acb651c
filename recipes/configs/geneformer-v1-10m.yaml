# The published 6-layer model: 10,288,722 parameters with the V1 dictionary. The paper reports 3 epochs.
# The other training settings are a usual choice for this size, and make no claim to be the published ones.
recipe: pretrain_geneformer

num_hidden_layers: 6
hidden_size: 256
intermediate_size: 512
num_attention_heads: 4
max_length: 2048
dropout: 0.02
initializer_range: 0.02
svd_start: false
contrastive_weight: 0.0

per_device_train_batch_size: 12
per_device_eval_batch_size: 12
num_train_epochs: 3
learning_rate: 1.0e-3
warmup_steps: 0.02
weight_decay: 0.001

logging_steps: 100
eval_steps: 0.02
save_steps: 5000
save_total_limit: null

on_gpu:
  bf16: true
  torch_compile: true
