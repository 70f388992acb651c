"""Compatibility: the flags and settings files of the scripts that the recipes replace, and release 0.1.0's helpers."""

# Recipes written for release 0.1.0 do not declare their mutually exclusive options, and rely on these.
UNDECLARED_EXCLUSIVE_OPTIONS = (
    ("num_rounds", "max_steps"),
    ("num_rounds", "num_train_epochs"),
    ("reward_fn", "reward_model"),
    ("final_learning_rate", "lr_scheduler_type"),
    ("save_every_epochs", "save_steps"),
    ("save_every_epochs", "save_strategy"),
)

# Presets of release 0.1.0 have gained these. A recipe written for that release lacks them, and trains as it did.
NEWER_PRESET_OPTIONS = frozenset({"svd_start", "contrastive_weight"})
