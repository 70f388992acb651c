"""Optimizers' settings and learning-rate schedules."""
