"""Keeps a logger that fails, such as one whose server or disk is gone, from ending the run."""

from collections.abc import Iterable

from transformers import PrinterCallback, TrainerCallback
from transformers.integrations import INTEGRATION_TO_CALLBACK

from hf_pretrain.errors import reporting

# A logger that cannot even start is a mistake in the settings, which costs no step to correct.
_EVENTS = ("on_log", "on_evaluate", "on_save", "on_train_end")


def tolerate_failures(callbacks: Iterable[TrainerCallback]) -> None:
    """Turn the errors of transformers' own loggers among `callbacks` into notices. A user's callback still raises."""
    for callback in callbacks:
        if type(callback) in (PrinterCallback, *INTEGRATION_TO_CALLBACK.values()):
            for event in set(_EVENTS) - vars(callback).keys():
                setattr(callback, event, reporting(type(callback).__name__)(getattr(callback, event)))
