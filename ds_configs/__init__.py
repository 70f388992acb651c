"""DeepSpeed and accelerate settings."""
