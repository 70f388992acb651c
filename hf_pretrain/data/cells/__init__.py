"""Single cells: reading counts, ranking genes, grouping by length, and masking."""
