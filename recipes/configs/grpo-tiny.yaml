# The defaults of train_grpo.py, which --config and flags override: the largest of three digits, in about a minute.
recipe: train_grpo
default_preset: true

# Tuned for the digits. A policy of your own gets other defaults in place of these.
max_completion_length: 3
per_device_train_batch_size: 128 # 16 prompts, with 8 completions of each
per_device_eval_batch_size: 200
max_steps: 400
learning_rate: 5.0e-4 # At a higher rate it can stop trying the small digits before it has learnt them.
lr_scheduler_type: linear
eval_steps: 100
save_steps: 100
logging_steps: 20

# For every task.
eval_temperature: 0
eval_strategy: steps
eval_on_start: true
save_total_limit: 2
