"""Gives each trainer its own notices, and shows those that arise only on another process or in a loader worker."""

from typing import Any, Self

from accelerate.utils import gather_object
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from hf_pretrain.errors import NoticeLog, new_notice_log, notify_once, show_notice, use_notice_log


class Notices(Trainer):
    """Comes first among a trainer's bases, so that its log is in use before any of the others has a notice."""

    _notice_log: NoticeLog

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # A subclass may have notices before it calls `super().__init__`.
        trainer = super().__new__(cls)
        trainer._notice_log = new_notice_log()
        return trainer

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.add_callback(_CompareNotices(self._notice_log))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        use_notice_log(self._notice_log)
        return super().train(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        use_notice_log(self._notice_log)
        return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        use_notice_log(self._notice_log)
        return super().predict(*args, **kwargs)

    def _prepare_inputs(self, inputs: Any) -> Any:
        for notice in getattr(inputs, "notices", ()):
            notify_once(notice)
        return super()._prepare_inputs(inputs)


class _CompareNotices(TrainerCallback):
    """Comparing is a collective, so it happens after the first step and then only where the processes meet anyway."""

    def __init__(self, log: NoticeLog) -> None:
        self.log = log
        self.is_first_step = False

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.is_first_step = True

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *others: Any, **kwargs: Any) -> None:
        use_notice_log(self.log)  # A callback or a reward function may have used another trainer.
        if self.is_first_step:
            self.is_first_step = False
            self.compare(args)

    def compare(self, args: TrainingArguments, *others: Any, **kwargs: Any) -> None:
        """Show, on the main process, each notice that was held elsewhere and that it has not had itself."""
        if args.world_size == 1:
            return
        held = gather_object([(args.process_index, message) for message in self.log.held])
        self.log.held.clear()
        for process, message in held:
            if args.process_index == 0 and message not in self.log.seen:
                self.log.seen.add(message)
                show_notice(f"Process {process}: {message}")

    on_save = on_evaluate = on_predict = on_train_end = compare
