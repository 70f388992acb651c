"""One training script per system. Copy one and change it."""
