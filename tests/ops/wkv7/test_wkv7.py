"""`wkv7` on a CPU. tests/gpu/test_wkv7_gpu.py has the fla back end."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

from hf_pretrain.errors import InputError
from hf_pretrain.ops import wkv7
from hf_pretrain.ops.wkv7.custom_op import fused_wkv7
from tests.ops.wkv7.recurrence import VECTORS, assert_exact, hard_inputs, random_inputs, results_and_gradients

OPTIONS = ("state", "start_state", "mask", "reset")


@pytest.fixture(params=["reference", "chunked", "cpu"])
def run(request):
    return partial(wkv7, backend=request.param)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 1, 1, 1), ()),
        ((3, 1, 2, 16), OPTIONS),
        ((2, 64, 3, 5), ()),
        ((2, 65, 3, 16), ("start_state",)),
        ((2, 70, 3, 32), ("mask", "reset")),
        ((2, 131, 3, 20), OPTIONS),
    ],
    ids=str,
)
def test_results_and_gradients_equal_the_definition(run, shape, options):
    assert_exact(run, random_inputs(*shape, *options))


def test_both_extremes_of_decay_and_a_repeated_key(run):
    assert_exact(run, hard_inputs(200, 64))


def test_the_lowest_decay_allowed(run):
    inputs = random_inputs(1, 130, 2, 16, "state")
    inputs["log_decay"].fill_(-1)
    assert_exact(run, inputs)


def test_resets_and_padding_at_the_edges_of_chunks(run):
    inputs = random_inputs(4, 130, 2, 8, *OPTIONS)
    inputs["reset"][:] = False
    inputs["reset"][0, [0, 31, 32, 63, 64, 129]] = True
    inputs["reset"][1] = True
    inputs["reset"][2, 129], inputs["mask"][2, 60:] = True, False
    inputs["mask"][3] = False
    assert_exact(run, inputs)


def test_chained_calls_equal_one(run):
    def in_pieces(state, start_state, **tokens):
        outputs = []
        for piece in slice(0, 0), slice(0, 1), slice(1, 70), slice(70, None):
            output, state = run(
                **{name: x[:, piece] for name, x in tokens.items()}, state=state, start_state=start_state
            )
            outputs.append(output)
        return torch.cat(outputs, 1), state

    inputs = random_inputs(2, 80, 2, 16, *OPTIONS)
    state = inputs["state"].clone()
    assert_exact(in_pieces, inputs)
    assert torch.equal(inputs["state"], state)


def test_padding_hides_its_nans(run):
    inputs = random_inputs(2, 20, 2, 16, "mask")
    spoiled = {name: inputs[name].where(inputs["mask"][..., None, None], torch.nan) for name in VECTORS}
    assert_close(results_and_gradients(run, inputs | spoiled), results_and_gradients(run, inputs), rtol=0, atol=0)


def test_any_strides_and_either_result_alone(run):
    inputs = random_inputs(3, 9, 2, 16, *OPTIONS)
    strided = {name: x.mT.contiguous().mT for name, x in inputs.items()}
    assert_exact(run, strided)
    key = strided["key"].requires_grad_()
    separate = [torch.autograd.grad(run(**strided)[index].sum(), key)[0] for index in (0, 1)]
    assert_close(sum(separate), torch.autograd.grad(sum(x.sum() for x in run(**strided)), key)[0], rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_arithmetic_and_state_are_fp32_under_autocast(run, dtype):
    inputs = random_inputs(2, 70, 2, 16, "state")
    inputs |= {name: inputs[name].to(dtype) for name in ("receptance", "value", "beta")}
    with torch.autocast("cpu", dtype):
        output, state = run(**inputs)
    expected_output, expected_state = run(**{name: x.float() for name, x in inputs.items()})
    assert_close((output, state), (expected_output.to(dtype), expected_state), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(0, 3, 2, 4), (2, 0, 2, 4), (2, 3, 0, 4), (2, 3, 2, 0)], ids=str)
def test_any_size_may_be_zero(run, shape):
    inputs = random_inputs(*shape, *OPTIONS)
    output, state = run(**inputs)
    assert output.shape == shape
    assert torch.equal(state, inputs["state"])


def test_the_kernel_is_the_default_and_does_not_depend_on_the_threads():
    inputs = random_inputs(2, 40, 3, 64, *OPTIONS)
    expected, threads = results_and_gradients(partial(wkv7, backend="cpu"), inputs), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert_close(results_and_gradients(wkv7, inputs), expected, rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)


def test_the_kernel_keeps_a_nan_within_its_head_and_document():
    inputs = random_inputs(1, 12, 2, 16)
    inputs["key"][0, 2, 0, 0] = torch.nan
    output, _ = wkv7(**inputs, reset=torch.arange(12)[None] == 6)
    assert output.isnan().any(-1)[0].nonzero().tolist() == [[t, 0] for t in range(2, 6)]


def test_the_kernels_gradient_does_not_linger_in_subnormals():
    inputs = hard_inputs(300, 16)
    value = inputs["value"].requires_grad_()
    wkv7(**inputs)[0][:, -1].sum().backward()
    assert value.grad[0, -50:, 1].all()
    assert not value.grad[0, :100, 1].any()


def test_the_operator_matches_its_fake():
    inputs = random_inputs(2, 5, 2, 16, "state", "start_state", "reset")
    reset = inputs.pop("reset")
    checks = "test_schema", "test_faketensor"
    torch.library.opcheck(fused_wkv7, ([x.requires_grad_() for x in inputs.values()], reset, "cpu"), test_utils=checks)


@pytest.mark.parametrize(("backend", "dynamic"), [("auto", True), ("chunked", False)])
def test_compiles_as_one_graph_that_autocast_leaves_alone(backend, dynamic):
    compiled = torch.compile(partial(wkv7, backend=backend), fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_exact(torch.autocast("cpu", torch.float16)(compiled), random_inputs(2, 66, 2, 5, *OPTIONS))


def test_fp64_falls_back_with_a_notice_and_has_second_derivatives(caplog):
    inputs = random_inputs(1, 3, 1, 2, "state")
    assert torch.autograd.gradgradcheck(wkv7, [x.double().requires_grad_() for x in inputs.values()], fast_mode=True)
    assert caplog.text.count("chunked PyTorch form: the kernels do not compute in fp64") == 1


def test_forward_mode_falls_back():
    inputs = random_inputs(1, 3, 1, 4)
    with forward_ad.dual_level():
        output, _ = wkv7(**inputs | {"value": forward_ad.make_dual(inputs["value"], inputs["value"])})
        assert_close(*forward_ad.unpack_dual(output))  # It is linear in the values.


def test_other_devices_take_the_chunked_form(caplog):
    output, state = wkv7(**{name: x.to("meta") for name, x in random_inputs(2, 70, 3, 4, *OPTIONS).items()})
    assert (output.shape, state.shape) == ((2, 70, 3, 4), (2, 3, 4, 4))
    assert "there is no kernel for meta tensors" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": torch.ones(2, 5, 12)}, r"key must be \(batch, time, heads, head size\)"),
        ({"beta": torch.ones(2, 4, 3, 4)}, r"beta must have shape \(2, 5, 3, 4\)"),
        ({"state": torch.ones(3, 4, 4)}, r"state must have shape \(2, 3, 4, 4\)"),
        ({"start_state": torch.ones(2, 3, 4, 4)}, r"start_state must have shape \(3, 4, 4\)"),
        ({"mask": torch.ones(2, 5)}, "mask must be boolean"),
        ({"value": torch.ones(2, 5, 3, 4).long()}, "value must be floating-point"),
        ({"alpha": torch.ones(2, 5, 3, 4, device="meta")}, "alpha is on meta"),
        ({"backend": "chunk"}, "unknown backend 'chunk'.*Did you mean chunked"),
        ({"backend": "fla"}, "cannot use backend='fla': the tensors are on cpu"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(InputError, match=message):
        wkv7(**random_inputs(2, 5, 3, 4) | change)
