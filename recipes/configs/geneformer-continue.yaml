# Continued pretraining of a published model on your own cells. Name the model in --model_name_or_path.
# It keeps its sizes, its dropout and its masked loss. The recipe chooses a learning rate for its size.
recipe: pretrain_geneformer

svd_start: false
contrastive_weight: 0.0

per_device_train_batch_size: 4
gradient_accumulation_steps: 8
per_device_eval_batch_size: 4
num_train_epochs: 1
warmup_steps: 0.1
weight_decay: 0.001

eval_on_start: true # The published model's scores, to compare with.
eval_steps: 0.2
save_steps: 1000

on_gpu:
  bf16: true
  torch_compile: true
