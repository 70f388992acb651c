"""Comparisons with peers, too long and too noisy for the test suite."""
