"""What the comparisons share: settings, taking turns, the limit set by matrix products, and keeping the results."""
