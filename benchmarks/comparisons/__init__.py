"""One module for each section of docs/performance.md, with `compare(settings) -> Report`.

Those of trainers also have `sides(settings)`, ours first. A module with a peer imports hf_pretrain only inside
functions, so that nothing it does to a process can help or hinder the peer.
"""

TRAINERS = ["rwkv", "llama", "geneformer", "ppo", "grpo"]
NAMES = [
    *TRAINERS, "perturbation", "rwkv7", "tokens_to_loss", "wkv", "wkv7", "rwkv_length",
    "cell_order", "streaming", "token_files", "tokenize_cells",
]  # fmt: skip
