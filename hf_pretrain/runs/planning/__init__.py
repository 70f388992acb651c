"""`hf-pretrain plan`: estimates of a run's memory, steps and FLOPs, from the model's shapes alone."""
