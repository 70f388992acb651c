"""Runs a stock model faster. Each fast path is first checked to be exact for the model, or else it falls back."""
