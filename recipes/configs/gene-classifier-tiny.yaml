# The defaults of classify_genes.py, beneath every other file. They suit a model of geneformer-tiny's size.
recipe: classify_genes
default_preset: true

max_length: 256
initializer_range: 0.1

per_device_train_batch_size: 16
per_device_eval_batch_size: 16
num_train_epochs: 1
learning_rate: 1.0e-3
warmup_steps: 0.1

logging_steps: 10
logging_first_step: true
eval_strategy: steps
eval_steps: 0.2
save_steps: 250
save_total_limit: 2

on_gpu:
  bf16: true
  torch_compile: true
