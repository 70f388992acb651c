# The defaults of pretrain_open_llama.py: the same small model, with Open-Llama's two embedding options on.
recipe: pretrain_open_llama
default_preset: true
extends: baichuan-tiny
use_stable_embedding: true
shared_input_output_embedding: true
