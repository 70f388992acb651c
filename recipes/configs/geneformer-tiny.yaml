# The defaults of pretrain_geneformer.py, which --config and flags override: a minute or two on a laptop.
recipe: pretrain_geneformer
default_preset: true

num_hidden_layers: 2
hidden_size: 64
intermediate_size: 128
num_attention_heads: 2
max_length: 256
dropout: 0.0
initializer_range: 0.1 # From BERT's 0.02, a model this narrow learns only how common each gene is.

# On one dataset, the masked loss alone gives embeddings that mostly follow sequencing depth.
svd_start: true
contrastive_weight: 1.0

per_device_train_batch_size: 16
per_device_eval_batch_size: 16
train_sampling_strategy: group_by_length
max_steps: 600
learning_rate: 3.0e-3
warmup_steps: 0.05

logging_steps: 10
logging_first_step: true
eval_strategy: steps
eval_steps: 0.1
save_steps: 200
save_total_limit: 2

on_gpu:
  bf16: true
  torch_compile: true
