"""Resuming from a whole checkpoint, with each change since then either applied or refused."""

from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, TrainOutput

from hf_pretrain.data.rows import fingerprint
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.checkpoints import Manifest, newest_whole, require_resumable, run_number
from hf_pretrain.files.resumable import describe_changes
from hf_pretrain.files.writing import read_json
from hf_pretrain.optim.settings import OptimizerSettings
from hf_pretrain.trainers.base.early_stopping import EarlyStopping
from hf_pretrain.trainers.base.schedule_free import ScheduleFree
from hf_pretrain.trainers.base.searching import Searching

_POSITION = ("data", "seed", "data_seed", "train_sampling_strategy", "global_batch_size")
_SCHEDULE = (
    *("learning_rate", "final_learning_rate", "max_steps", "warmup_steps"),
    *("lr_scheduler_type", "lr_scheduler_kwargs", "max_grad_norm"),
)


class Resuming(EarlyStopping, Searching, ScheduleFree):
    _checkpoint: str | None = None
    _wanted: OptimizerSettings | None = None
    _made: tuple[int, dict[str, Any]] | None = None
    _replica: Any
    optimizer: Any
    final_learning_rate: float | None

    def train(
        self, resume_from_checkpoint: Any = None, *args: Any, allow_changes: bool = False, **kwargs: Any
    ) -> TrainOutput:
        """Train, or resume from the named checkpoint or, given True, from the newest whole one.

        Args:
            allow_changes: Resume even though the data, the seed or the global batch size has changed.
        """
        checkpoint = self._choose_checkpoint(resume_from_checkpoint)
        self._checkpoint, self._newest_checkpoint = str(checkpoint) if checkpoint else None, checkpoint
        self._allow_changes, self._saved_step, self._unrotated = allow_changes, None, None
        self._wanted = None
        self._earlier: dict[str, Any] = {}
        if checkpoint:
            state = read_json(checkpoint / TRAINER_STATE_NAME)
            self._earlier = {"max_steps": state["max_steps"]} | Manifest.read(checkpoint).settings
            self._saved_step = state["global_step"]
            self._check_engine()
        self._drop_an_outdated_optimizer()
        return super().train(self._checkpoint, *args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new:
            self._made = id(optimizer), self._optimizer_arguments()
        return optimizer

    def _optimizer_arguments(self) -> dict[str, Any]:
        return {name: getattr(self.args, name, None) for name in OptimizerSettings.NAMES}

    def _drop_an_outdated_optimizer(self) -> None:
        """A second `train()` would keep the first one's optimizer, and so ignore a rate that was lowered since."""
        if self._made is None or self.optimizer is None or self.model_init is not None:
            return
        made, arguments = self._made
        changes = describe_changes(arguments, self._optimizer_arguments(), arguments)
        if changes and made == id(getattr(self.optimizer, "optimizer", self.optimizer)):  # Inside accelerate's wrapper.
            self.optimizer = None
            if not self._checkpoint:
                notify_once(f"Training with a new optimizer, since {changes}.")

    def _choose_checkpoint(self, wanted: Any) -> Path | None:
        if not wanted:
            return None
        checkpoint = newest_whole(Path(self.args.output_dir)) if wanted is True else Path(wanted)
        if len(found := set(gather_object([checkpoint.name if checkpoint else "none"]))) > 1:
            raise InputError(
                f"The machines see different checkpoints ({', '.join(sorted(found))}). Put output_dir on a file system "
                "that they share, or name one that all have."
            )
        if checkpoint is None:
            raise InputError(f"{self.args.output_dir}: holds no whole checkpoint to resume from.")
        require_resumable(checkpoint)
        return checkpoint

    def _engine(self) -> dict[str, Any]:
        engine = "plain"
        if self.is_deepspeed_enabled:
            engine = f"ZeRO-{self.accelerator.state.deepspeed_plugin.zero_stage}"
        return {"engine": "FSDP" if self.is_fsdp_enabled else engine, "processes": self.args.world_size}

    def _check_engine(self) -> None:
        fixed = ["engine"]
        if self.is_deepspeed_enabled:
            config = self.accelerator.state.deepspeed_plugin.deepspeed_config
            fixed = [] if config.get("checkpoint", {}).get("load_universal") else ["engine", "processes"]
        if changes := describe_changes(self._earlier, self._engine(), fixed):
            raise InputError(
                f"{self._checkpoint}: its optimizer state cannot be loaded ({changes}). Set that back, or start a new "
                "run from its weights."
            )

    def _init_training_state(self, max_steps: int, steps_per_epoch: int, *args: Any, **kwargs: Any) -> tuple[int, int]:
        replicas = self._replica[1]
        self._settings = self._engine() | {
            "data": fingerprint(self.train_dataset),
            "seed": self.args.seed,
            "data_seed": self.args.data_seed,
            "train_sampling_strategy": self.args.train_sampling_strategy,
            "global_batch_size": self._train_batch_size * self.args.gradient_accumulation_steps * replicas,
            "steps_per_epoch": None if self._stream is not None else steps_per_epoch,
            "learning_rate": self.args.learning_rate,
            "final_learning_rate": self.final_learning_rate,
            "max_steps": max_steps,
            "warmup_steps": self.args.get_warmup_steps(max_steps),
            "lr_scheduler_type": self.args.lr_scheduler_type.value,
            "lr_scheduler_kwargs": str(self.args.lr_scheduler_kwargs or {}),
            "max_grad_norm": self.args.max_grad_norm,
        }
        self._check_position()
        if self.args.should_save:  # Each trial of a search has its own folder.
            self._run_number = run_number(Path(self._get_output_dir(self._trial)), self._newest_checkpoint)
        position = super()._init_training_state(max_steps, steps_per_epoch, *args, **kwargs)
        if self._checkpoint:
            self._find_best_checkpoint(Path(self._checkpoint))
        self.state.compute_steps(self.args, max_steps)  # Trainer would log and save at the checkpoint's intervals.
        self.state.train_batch_size = self._train_batch_size
        return position

    def _find_best_checkpoint(self, resumed: Path) -> None:
        """Trainer knows the best checkpoint by its path, and forgets it if the run's folder has been moved."""
        best = resumed.with_name(f"{PREFIX_CHECKPOINT_DIR}-{self.state.best_global_step}")
        if self.state.best_model_checkpoint is None and best.is_dir():
            self.state.best_model_checkpoint = str(best)
            notify_once(f"The best checkpoint so far is now {best}.")

    def _settings_to_record(self) -> dict[str, Any]:
        return self._settings

    def _check_position(self) -> None:
        earlier, now = self._earlier, self._settings
        if changes := describe_changes(earlier, now, _POSITION) or describe_changes(earlier, now, ["steps_per_epoch"]):
            if not (self._allow_changes or self.args.ignore_data_skip):
                raise InputError(
                    f"{self._checkpoint}: resuming would repeat some data and pass over other data ({changes}). Set "
                    "that back, or insist with allow_changes."
                )
            notify_once(f"Resuming regardless ({changes}), so some data may repeat or be passed over.")
        if changes := describe_changes(earlier, now, ["processes"]):
            if self._stream is not None and not self.args.ignore_data_skip:
                raise InputError(
                    f"{self._checkpoint}: a stream cannot be shared out anew ({changes}). Set that back, or set "
                    "ignore_data_skip to read the data from its start."
                )
            notify_once(f"Resuming on another number of processes ({changes}).")

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        """The last hook before a checkpoint overwrites the optimizer's and the scheduler's settings."""
        scheduler = super().create_scheduler(*args, **kwargs)
        if self._checkpoint and hasattr(self.optimizer, "param_groups"):
            self._wanted = OptimizerSettings(self.optimizer, scheduler)
        return scheduler

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if self._wanted is None:
            return
        earlier, now = self._wanted.loaded_and_wanted(self.optimizer)
        earlier, now = self._earlier | earlier, self._settings | now
        if changes := describe_changes(earlier, now, [*_SCHEDULE, *OptimizerSettings.NAMES]):
            rate_changed = earlier.get("learning_rate") != now["learning_rate"]
            self._wanted.apply(self.optimizer, self.lr_scheduler, rate_changed)
            notify_once(f"From step {self.state.global_step + 1} on, the new settings apply: {changes}.")
