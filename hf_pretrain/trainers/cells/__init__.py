"""Trainers of a BERT on cells whose genes are listed by rank."""
