"""Subclasses of the Hugging Face Trainer. Importing one loads none of the others."""
