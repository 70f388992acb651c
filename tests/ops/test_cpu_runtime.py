import platform

import pytest

from benchmarks.harness.memory import used_bytes
from hf_pretrain.ops.cpu_runtime import release_freed_memory


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_holes_between_live_blocks_go_back_to_the_system():
    blocks = [b"x" * (2**16 + size) for size in range(1024)]
    del blocks[::2]
    before = used_bytes()
    release_freed_memory()
    assert before - used_bytes() > 2**24
