# The published size, for the V2 dictionary. The training settings are not the published ones.
extends: geneformer-v2-104m
num_hidden_layers: 18
hidden_size: 1152
intermediate_size: 4608
num_attention_heads: 18
learning_rate: 1.0e-4
