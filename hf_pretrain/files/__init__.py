"""Opening text and settings, atomic writes, caches, and which files make up a run."""
