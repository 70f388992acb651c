"""Proximal policy optimisation against a reward function."""
