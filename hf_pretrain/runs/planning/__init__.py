"""What `hf-pretrain plan` works out from a model's shapes alone."""
