extends: open-llama-7b
num_hidden_layers: 80
hidden_size: 8192
intermediate_size: 22016
num_attention_heads: 64
activation_checkpointing: true
