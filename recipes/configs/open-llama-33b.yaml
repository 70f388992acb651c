extends: open-llama-7b
num_hidden_layers: 60
hidden_size: 6656
intermediate_size: 17920
num_attention_heads: 52
activation_checkpointing: true
