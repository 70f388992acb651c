# The defaults of pretrain_open_llama.py: the same small model, with Open-Llama's two embedding options on.
extends: baichuan-tiny
use_stable_embedding: true
shared_input_output_embedding: true
