"""Text: reading, caching and cutting into rows."""
