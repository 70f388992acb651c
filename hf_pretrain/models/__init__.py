"""Configs, models and tokenizers. Flat and self-contained, because these files travel with saved models."""
