extends: baichuan-7b
num_hidden_layers: 40
hidden_size: 5120
intermediate_size: 13696
num_attention_heads: 40
position_embedding: alibi
