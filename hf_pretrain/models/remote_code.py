"""Saves a model's source files with it, so that it loads where this package is not installed."""

import copy
import os
import shutil
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.dynamic_module_utils import get_relative_import_files


class ConfigWithCode(PreTrainedConfig):
    """A config that saves its model's code.

    Saving `configuration_x.XConfig` also saves `modeling_x`, with what it imports, and an `auto_map` to both.
    `register_for_auto_class` would map only the class that was saved, and would make transformers treat the installed
    classes as remote code.
    """

    def __post_init__(self, **kwargs: Any) -> None:
        if self._auto_class is None:  # A stored map may name another project's code, which will not be saved.
            kwargs.pop("auto_map", None)
        super().__post_init__(**kwargs)

    def _require_format_version(self, newest: int) -> None:
        """Refuse a config that was saved in a newer format than this code reads."""
        if self.format_version > newest:
            raise ValueError(
                f"This model has format version {self.format_version}, and this code reads up to {newest}. "
                "Upgrade hf_pretrain."
            )

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> None:
        package, _, configuration = type(self).__module__.rpartition(".")
        modeling = Path(__file__).with_name(configuration.replace("configuration_", "modeling_") + ".py")
        saved = self
        # Otherwise this is a user's subclass, or remote code, whose files transformers saves by itself.
        if package == __package__ and modeling.is_file():
            Path(save_directory).mkdir(parents=True, exist_ok=True)
            for source in map(Path, {str(modeling), *get_relative_import_files(modeling)}):
                shutil.copyfile(source, Path(save_directory, source.name))
            family = type(self).__name__.removesuffix("Config")
            saved = copy.copy(self)
            saved.auto_map = {
                "AutoConfig": f"{configuration}.{family}Config",
                "AutoModel": f"{modeling.stem}.{family}Model",
                "AutoModelForCausalLM": f"{modeling.stem}.{family}ForCausalLM",
                **getattr(self, "auto_map", {}),
            }
        super(ConfigWithCode, saved).save_pretrained(save_directory, push_to_hub, **kwargs)
