from unittest.mock import Mock

import pytest
import torch

from hf_pretrain.ops import cpu_products

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def force_onednn(monkeypatch):
    """Send products of any size to oneDNN, on any maker's processor. Returns a mock that counts them."""
    if not HAS_ONEDNN:
        pytest.skip("oneDNN's products are used only on x86")
    monkeypatch.setattr(cpu_products, "_has_amd_avx512", lambda: True)
    monkeypatch.setattr(cpu_products, "_FEWEST_MULTIPLICATIONS", 1)
    product, counter = cpu_products._onednn_product, Mock()

    def counted(*factors):
        counter()  # Without the tensors: a gradient that something else holds is copied.
        return product(*factors)

    monkeypatch.setattr(cpu_products, "_onednn_product", counted)
    return counter
