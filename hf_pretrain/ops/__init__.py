"""Fast paths: tensors in, tensors out."""
