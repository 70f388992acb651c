extends: rwkv-enwik8
num_hidden_layers: 24
hidden_size: 1024
learning_rate: 4.0e-4
