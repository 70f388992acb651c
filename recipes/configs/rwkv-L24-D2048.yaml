extends: rwkv-enwik8
num_hidden_layers: 24
hidden_size: 2048
learning_rate: 3.0e-4
