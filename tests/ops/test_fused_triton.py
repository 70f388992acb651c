"""The fused loss's and RWKV's elementwise kernels compile for real GPUs. `tests/gpu` checks their results."""

import json
import sys

import pytest

from tests.ops.wkv.test_wkv_triton import python
from tests.sweeps import further

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is published for Linux only")


@pytest.mark.parametrize("target", ["sm_80", *further("sm_90")])
def test_kernels_compile_with_wide_loads_and_without_spills(target, tmp_path):
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    _trial, *launches = json.loads(python("-m", "tests.ops.compile_fused_kernels", target, **environment))
    assert len({launch["kernel"] for launch in launches}) == 11
    assert [each for each in launches if each["spilled"] or each["uses_fp64"] or not each["vectorized"]] == []
