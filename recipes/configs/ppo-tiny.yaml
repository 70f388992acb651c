# The defaults of train_ppo.py, which --config and flags override: random walks, in a minute or two on a laptop.
recipe: train_ppo
default_preset: true

# Tuned for the walks. With a policy of your own, trlX's defaults take the place of these.
num_rounds: 40
num_rollouts: 200
chunk_size: 200
init_kl_coef: 0
max_new_tokens: 9
per_device_train_batch_size: 100
per_device_eval_batch_size: 200
learning_rate: 5.0e-4
lr_scheduler_type: linear
eval_steps: 80
save_steps: 80

# For every task.
adam_beta2: 0.95
weight_decay: 1.0e-6
logging_steps: 8
eval_strategy: steps
eval_on_start: true
save_total_limit: 2
