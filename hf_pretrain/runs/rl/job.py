"""What `hf-pretrain plan` counts for any method that trains on sampled responses."""

from functools import cached_property
from typing import Any, ClassVar

from torch import nn

from hf_pretrain.runs.planning.job import Job
from hf_pretrain.trainers.rl.config import RLConfig


class RLJob(Job):
    """A job that asks its trainer's config what a round holds."""

    config_class: ClassVar[type[RLConfig]]
    config_fields: ClassVar[tuple[str, ...]]
    """The fields that bear on a plan."""
    notes = (
        "Every row counts as full length, and FLOPs are those of the updates only.",
        "Memory includes sampling and any reference, but no reward model.",
    )

    @cached_property
    def config(self) -> Any:
        return self.config_class(**{name: self.settings[name] for name in self.config_fields if name in self.settings})

    @property
    def has_reference(self) -> bool:
        return self.config.needs_reference

    def trained_blocks(self, blocks: list[nn.Module]) -> list[nn.Module] | None:
        unfrozen = self.settings.get("num_layers_unfrozen", -1)
        return None if unfrozen < 0 else blocks[max(len(blocks) - unfrozen, 0) :]
