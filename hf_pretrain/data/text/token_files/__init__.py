"""Files of token ids that other tools wrote, read where they lie: Megatron's, datatrove's, llm.c's and nanoGPT's."""
