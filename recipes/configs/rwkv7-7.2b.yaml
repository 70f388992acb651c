extends: rwkv7-2.9b
hidden_size: 4096
decay_low_rank_dim: 128
a_low_rank_dim: 128
v_low_rank_dim: 96
gate_low_rank_dim: 480
learning_rate: 2.0e-4
