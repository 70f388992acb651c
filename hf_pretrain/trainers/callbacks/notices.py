"""Shows the notices that arise only on another process."""

from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainingArguments

from hf_pretrain.errors import NoticeLog, show_notice, use_notice_log


class CompareNotices(TrainerCallback):
    """Gathers the processes' notices: after the first step, and then only where the processes wait for each other."""

    def __init__(self, log: NoticeLog) -> None:
        self.log = log
        self.is_first_step = False

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.is_first_step = True

    def on_step_end(self, args: TrainingArguments, *others: Any, **kwargs: Any) -> None:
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
