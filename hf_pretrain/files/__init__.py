"""Files on disk: finding and opening a user's, writing our own safely, and knowing which ones make up a run."""

from hf_pretrain.files.run_files import RunFile, register_files

__all__ = ["RunFile", "register_files"]
