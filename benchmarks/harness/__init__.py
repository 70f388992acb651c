"""What the comparisons share: settings, taking turns, the limit set by matmuls, and keeping the results."""
