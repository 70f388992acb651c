# The published size, for the V2 dictionary. The training settings are not the published ones.
extends: geneformer-v1-10m
num_hidden_layers: 12
hidden_size: 768
intermediate_size: 3072
num_attention_heads: 12
max_length: 4096
dropout: 0.1
cls_and_eos: true
learning_rate: 2.0e-4
