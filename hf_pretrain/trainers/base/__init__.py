"""What every trainer shares. Trainer's loop runs unchanged, and this package alone touches Trainer's private names."""

from hf_pretrain.trainers.base.trainer import BaseTrainer

__all__ = ["BaseTrainer"]
