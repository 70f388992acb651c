"""The benchmarks of `make gpu-check`. Each module has `comparisons(settings)`, which runs nothing."""
