extends: rwkv7-0.1b
num_hidden_layers: 24
hidden_size: 1024
learning_rate: 6.0e-4
per_device_train_batch_size: 3
per_device_eval_batch_size: 3
gradient_accumulation_steps: 10
