# The published 12-layer size, for the V1 dictionary. The training settings are not the published ones.
extends: geneformer-v1-10m
num_hidden_layers: 12
hidden_size: 512
intermediate_size: 1024
num_attention_heads: 8
learning_rate: 5.0e-4
