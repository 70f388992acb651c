"""Model cards and pushing to the Hub."""

from transformers import Trainer


class Publishing(Trainer):
    pass
