extends: rwkv-enwik8
num_hidden_layers: 12
hidden_size: 768
learning_rate: 6.0e-4
