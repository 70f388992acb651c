# Geneformer's defaults for fine-tuning its 6-layer model on genes. Name the model in --model_name_or_path.
recipe: classify_genes

per_device_train_batch_size: 12
per_device_eval_batch_size: 12
train_sampling_strategy: group_by_length
num_train_epochs: 1
learning_rate: 5.0e-5
warmup_steps: 500
weight_decay: 0.001

logging_steps: 50
eval_steps: 0.1
save_steps: 1000

on_gpu:
  bf16: true
  torch_compile: true
