"""The observer's counts. On a card, these also hold the simulated device's list of waits against the real one."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.gpu.observer import SdpaCall, observe
from tests.gpu.training import COMPILE_BACKEND

WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def heads(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[0].item(),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: bool(x.any()),
        lambda x: x.nonzero(),
        lambda x: x[x > 1],
        lambda x: torch.equal(x, x + 1),
        lambda x: torch.cuda.synchronize(),
    ],
)
def test_a_read_is_counted_at_its_line(read):
    values = torch.arange(4, device="cuda")
    with observe() as seen:
        read(values)
    assert seen.reads == {f"gpu/test_observer.py:{inspect.getsourcelines(read)[1]}": 1}
    assert not seen.uploads


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_only_a_pinned_non_blocking_upload_is_no_wait(pinned, non_blocking):
    values = torch.ones(4, pin_memory=pinned)
    with observe() as seen:
        values.to("cuda", non_blocking=non_blocking)
    assert seen.uploads.total() == (0 if pinned and non_blocking else 1)
    assert not seen.reads


def test_work_that_stays_on_the_device_is_no_wait():
    values = torch.arange(4, device="cuda")
    with observe() as seen:
        values[values > 1] = 1
        values.repeat_interleave(2)[values].where(values > 0, 3).sum().to("cpu", non_blocking=True)
    assert not seen.waits


def test_nothing_is_recorded_after_the_block():
    with observe() as seen:
        pass
    query = heads(1, 2, 4, 8)
    F.scaled_dot_product_attention(query, query, query).sum().item()
    assert not seen.kernels and not seen.waits
    assert torch.cuda.get_sync_debug_mode() == 0


def test_a_constant_can_be_made_while_tracing_during_and_after_the_block():
    """Inductor does so as it prepares its patterns."""
    with observe(), FakeTensorMode():
        assert torch.tensor(2.0, device="cuda").is_cuda
    with FakeTensorMode():
        assert torch.tensor(2.0, device="cuda").is_cuda


def test_sdpa_calls_say_whether_cudnn_could_take_them():
    half, single = heads(1, 2, 4, 8), heads(1, 2, 6, 8, dtype=torch.float32)
    with observe() as seen:
        F.scaled_dot_product_attention(half, half, half)
        F.scaled_dot_product_attention(single, single, single)
        with sdpa_kernel(WITHOUT_CUDNN), torch.autocast("cuda", torch.bfloat16):
            F.scaled_dot_product_attention(single, single, single).sum().backward()
        with torch.inference_mode():
            inferred = half.clone()
            F.scaled_dot_product_attention(inferred, inferred, inferred)
    assert seen.kernels == {"sdpa": 4, "sdpa_backward": 1}
    assert seen.cudnn_shapes == {SdpaCall((1, 2, 4, 8), (1, 2, 4, 8), torch.bfloat16, True)}


@pytest.mark.parametrize("backend", ["eager", COMPILE_BACKEND])
def test_attention_is_counted_inside_compiled_graphs(backend):
    @torch.compile(backend=backend, fullgraph=True)
    def attend(x, offsets):
        x = torch.ops.aten._flash_attention_forward(x, x, x, offsets, offsets, 4, 4, 0.1, True, False)[0][None]
        return F.scaled_dot_product_attention(x, x, x).sum()

    tokens, offsets = heads(6, 2, 8), torch.tensor([0, 2, 6], dtype=torch.int32, device="cuda")
    for graphs in (1, 0):
        with observe() as seen:
            attend(tokens, offsets).backward()
        assert seen.kernels == {"flash_forward": 1, "flash_backward": 1, "sdpa": 1, "sdpa_backward": 1}
        assert (seen.graphs.total(), seen.graph_breaks, seen.recompiles) == (graphs, {}, {})


def test_graph_breaks_and_recompiles_come_with_their_reasons():
    @torch.compile(backend="eager", dynamic=False)
    def broken(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    with observe() as first:
        broken(heads(2))
    with observe() as second:
        broken(heads(3))
    assert (first.graphs.total(), first.graph_breaks.total(), first.recompiles.total()) == (2, 1, 0)
    assert second.recompiles.total() == 2
    assert all("size mismatch" in reason for reason in second.recompiles)


def test_triton_kernels_are_counted_by_name():
    rms_norm = pytest.importorskip("liger_kernel.transformers.functional").liger_rms_norm
    with observe() as seen:
        rms_norm(heads(3, 16), heads(16), 1e-6).sum().backward()
    assert seen.kernels == {"_rms_norm_forward_kernel": 1, "_rms_norm_backward_kernel": 1}
