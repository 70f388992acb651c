"""Files of token ids that other tools wrote, read where they lie: Megatron's, datatrove's, llm.c's and nanoGPT's."""

from hf_pretrain.data.text.token_files.source import TokenSource, find_sources, open_sources, without_repeats

__all__ = ["TokenSource", "find_sources", "open_sources", "without_repeats"]
