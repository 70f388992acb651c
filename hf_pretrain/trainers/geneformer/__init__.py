"""Masked-gene pretraining of BERT."""
