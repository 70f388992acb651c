extends: open-llama-7b
num_hidden_layers: 40
hidden_size: 5120
intermediate_size: 13824
num_attention_heads: 40
activation_checkpointing: true
