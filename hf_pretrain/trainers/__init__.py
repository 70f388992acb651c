"""Subclasses of the Hugging Face Trainer."""
