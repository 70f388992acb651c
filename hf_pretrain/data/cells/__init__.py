"""Single-cell data: reading counts, ranking genes, splitting datasets, and building batches."""
