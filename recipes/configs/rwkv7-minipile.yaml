# RWKV-LM's MiniPile recipe, for its binidx files and the World vocabulary. Its batch of 16 is for one GPU.
recipe: pretrain_rwkv7

vocab_size: 65536
num_hidden_layers: 12
hidden_size: 768
max_length: 512
windows: true

per_device_train_batch_size: 16
num_train_epochs: 1
learning_rate: 6.0e-4
final_learning_rate: 6.0e-5
weight_decay: 0.001

eval_strategy: "no" # Holding tokens out would change the order of the windows.
save_steps: 2520 # The original's mini-epoch of 40,320 windows.

on_gpu:
  bf16: true
  tf32: true
  torch_compile: true
