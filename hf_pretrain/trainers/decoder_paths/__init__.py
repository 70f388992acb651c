"""Finds the fastest exact way to run a given decoder on packed documents."""
