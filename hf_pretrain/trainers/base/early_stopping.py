"""Early stopping across a resume. Trainer would start the callback's count at zero, and train a stopped run on."""

from typing import Any

from transformers import EarlyStoppingCallback, Trainer, TrainerState
from transformers.trainer_callback import ExportableState

from hf_pretrain.errors import notify_once


class EarlyStopping(Trainer):
    """The count of evaluations without improvement is the checkpoint's. The patience is that of the callback given."""

    _saved_counts: list[tuple[EarlyStoppingCallback, int]] | None = None

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self._saved_counts = self._counts_in_state() if self.state.global_step else None
        # Trainer fails to save the state of a callback that the checkpoint did not have.
        stateful = [each for each in self.callback_handler.callbacks if isinstance(each, ExportableState)]
        fresh = TrainerState(stateful_callbacks=stateful).stateful_callbacks
        self.state.stateful_callbacks = fresh | self.state.stateful_callbacks
        return super()._prepare_for_training(*args, **kwargs)

    def _counts_in_state(self) -> list[tuple[EarlyStoppingCallback, int]]:
        callbacks = [each for each in self.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback)]
        counts = []
        for kind in set(map(type, callbacks)):
            alike = [callback for callback in callbacks if type(callback) is kind]
            saved = self.state.stateful_callbacks.get(kind.__name__, [])
            # For several callbacks of one class, each save appends their states to a list.
            newest = saved[-len(alike) :] if isinstance(saved, list) else [saved]
            for callback, state in zip(alike, newest, strict=False):
                counts.append((callback, state["attributes"].get("early_stopping_patience_counter", 0)))
        return counts

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        """The first hook after `eval_on_start`, whose evaluation the unbroken run would not have counted."""
        counts, self._saved_counts = self._saved_counts, None
        if counts:
            for callback, count in counts:
                callback.early_stopping_patience_counter = count
            has_stopped = any(count >= callback.early_stopping_patience for callback, count in counts)
            self.control.should_training_stop = has_stopped
            if has_stopped:
                notify_once(f"This run stopped early at step {self.state.global_step}. Raise the patience to go on.")
                return
        super()._run_epoch(*args, **kwargs)
