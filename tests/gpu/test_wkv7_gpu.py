"""`wkv7` on a GPU: fla-core's kernels with our masks, resets and states, and the chunked form where they cannot run."""

import importlib.util
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from hf_pretrain.errors import InputError
from hf_pretrain.ops import wkv7
from tests.gpu import simulated
from tests.gpu.observer import observe
from tests.ops.wkv7.recurrence import assert_exact, hard_inputs, random_inputs

pytestmark = pytest.mark.filterwarnings("ignore:ChunkDeltaRuleFunction does not support float32")
needs_fla = pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="needs fla-core")
needs_card = pytest.mark.skipif(simulated.is_active(), reason="too slow in Triton's interpreter")
OPTIONS = ("state", "start_state", "mask", "reset")
FLA = partial(wkv7, backend="fla")


@pytest.fixture(autouse=True)
def no_tf32(monkeypatch):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")


def on_device(inputs, dtype=torch.float32):
    narrow = ("receptance", "key", "value", "alpha", "beta")
    return {name: x.to("cuda", dtype if name in narrow else x.dtype) for name, x in inputs.items()}


@needs_fla
def test_masks_resets_and_both_states_map_onto_flas_documents():
    inputs = random_inputs(2, 20, 2, 5, *OPTIONS)
    inputs["reset"][:] = False
    inputs["reset"][0, 18] = inputs["reset"][1, 0] = inputs["reset"][1, 19] = True
    inputs["mask"][:, 18], inputs["mask"][1, 19] = True, False
    assert_exact(FLA, on_device(inputs))


@needs_fla
def test_both_extremes_of_decay_and_a_repeated_key():
    assert_exact(FLA, on_device(hard_inputs(18, 16) if simulated.is_active() else hard_inputs(500, 64)))


@needs_fla
def test_autocast_picks_fla_and_compiles_as_one_graph():
    compiled = torch.compile(wkv7, fullgraph=True, backend="aot_eager")
    inputs = on_device(random_inputs(1, 5, 1, 16, "state") | {"reset": torch.arange(5)[None] == 3})
    with observe() as seen:
        assert_exact(torch.autocast("cuda", torch.bfloat16)(compiled), inputs, tolerance=2e-2)
    assert seen.kernels["chunk_dplr_bwd_kernel_dhu"] == 1


@needs_fla
@needs_card
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 3e-2), (torch.float16, 5e-3)])
@pytest.mark.parametrize("size", [24, 64, 128])
@pytest.mark.parametrize("options", [(), OPTIONS])
def test_training_sizes(dtype, tolerance, size, options):
    assert_exact(wkv7, on_device(random_inputs(3, 300, 3, size, *options), dtype), tolerance)


@needs_fla
def test_layers_that_share_their_resets_wait_once_and_see_a_change():
    inputs = on_device(random_inputs(1, 3, 1, 16), torch.bfloat16)
    reset = torch.tensor([[False, True, False]]).cuda()
    before, _ = wkv7(**inputs, reset=reset)
    with observe() as seen:
        wkv7(**inputs, reset=reset)
    assert not seen.waits
    after, _ = wkv7(**inputs, reset=reset.zero_())
    assert not torch.equal(before, after)


def test_a_step_of_generation_never_waits(caplog):
    inputs = random_inputs(3, 1, 2, 16, *OPTIONS)
    uploaded = on_device(inputs)
    with observe() as seen:
        results = wkv7(**uploaded)
    assert not (seen.waits or seen.kernels or caplog.text)
    assert_close([x.cpu() for x in results], list(wkv7(**inputs)))


@needs_fla
def test_fp32_takes_the_chunked_form_which_never_waits(caplog):
    inputs = on_device(random_inputs(2, 70, 2, 8, *OPTIONS))
    assert_exact(wkv7, inputs)
    with observe() as seen:
        wkv7(**inputs)
    assert not seen.waits
    assert "would round fp32" in caplog.text


def test_without_the_extra_the_chunked_form_runs_with_a_notice(monkeypatch, caplog):
    monkeypatch.setattr(importlib.import_module("hf_pretrain.ops.wkv7.dispatch"), "_HAS_FLA", False)
    inputs = on_device(random_inputs(2, 9, 2, 8, *OPTIONS), torch.bfloat16)
    assert_exact(wkv7, inputs, tolerance=5e-3)
    assert "chunked PyTorch form: fla-core is not installed (pip install 'hf_pretrain[fla]')" in caplog.text
    with pytest.raises(InputError, match="fla-core is not installed"):
        FLA(**inputs)
