"""The CPU paths that only large tensors take, under real DeepSpeed."""

import os

import pytest

from hf_pretrain.ops import rwkv_elementwise
from tests.distributed.test_sharding import assert_like_one_process, assert_same_models, start, train_and_resume
from tests.ops.onednn import HAS_ONEDNN, force_onednn
from tests.sweeps import covering


def with_large_batches_on_one_process(folder, run, engine):
    """The other process takes the plain paths, as it would with a smaller batch."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if engine and (os.environ["RANK"] == "0" or engine == "tensor_parallel"):
            force_onednn(monkeypatch)
            monkeypatch.setattr(rwkv_elementwise, "_ELEMENTS_PER_THREAD", 1)
        return train_and_resume(folder, run, engine, activation_checkpointing=engine == "zero3")


@pytest.mark.skipif(not HAS_ONEDNN, reason="oneDNN's matmuls are used only on x86")
@pytest.mark.parametrize(
    ("engine", "name"),
    [*covering(["zero2", "zero3"], ["gpt2", "rwkv"]), ("tensor_parallel", "llama")],
)
def test_equals_one_plain_process_and_resumes(engine, name, tmp_path):
    start(name, tmp_path)
    assert_like_one_process(with_large_batches_on_one_process, tmp_path, engine)
    assert_same_models(tmp_path / "several-resumed", tmp_path / "several", atol=0)
