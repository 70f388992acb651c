"""What a comparison is told about this run, and where it finds real data and its peers."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Settings:
    scratch: Path
    """An empty folder, removed after the comparison."""
    quick: bool = False
    """Tiny sizes and one turn, to see that everything runs."""
    bf16: bool = False
    device: str = "cpu"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float32

    @property
    def precision(self) -> str:
        return "bf16" if self.bf16 else "fp32"


def real_data(name: str) -> Path | None:
    """A file of the reference data, which is not part of the repository."""
    path = Path(os.environ.get("HF_PRETRAIN_SHARED", ROOT.parent / "shared"), "data", name)
    return path if path.exists() else None


def has_peer(package: str, version: str) -> bool:
    return (ROOT / "build" / f"{package}-{version}" / f"{package}-{version}.dist-info").is_dir()


def install_peer(package: str, version: str) -> Path:
    """A folder under build/ for the front of `sys.path`. It holds the peer alone, so all sides share one torch."""
    folder = ROOT / "build" / f"{package}-{version}"
    if not has_peer(package, version):
        options = ["--quiet", "--no-deps", "--upgrade", "--target", str(folder)]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, f"{package}=={version}"], check=True)
    return folder
