"""Other projects' checkpoints and settings."""
