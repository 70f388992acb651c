"""Reading and arranging training data."""
