"""Launching, collectives, and one engine interface over a single process, DDP, FSDP and DeepSpeed."""
