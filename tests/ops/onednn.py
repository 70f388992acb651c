from unittest.mock import Mock

import pytest
import torch

from hf_pretrain.ops import cpu_matmul

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def force_onednn(monkeypatch):
    """Send matmuls of any size to oneDNN, on any maker's processor. Returns a mock that counts them."""
    if not HAS_ONEDNN:
        pytest.skip("oneDNN's matmuls are used only on x86")
    monkeypatch.setattr(cpu_matmul, "_has_amd_avx512", lambda: True)
    monkeypatch.setattr(cpu_matmul, "_MIN_MULTIPLICATIONS", 1)
    matmul, counter = cpu_matmul._onednn_matmul, Mock()

    def counted(*factors):
        counter()  # Without the tensors: a gradient that something else holds is copied.
        return matmul(*factors)

    monkeypatch.setattr(cpu_matmul, "_onednn_matmul", counted)
    return counter
