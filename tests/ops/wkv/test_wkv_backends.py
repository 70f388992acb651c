"""What every back end must do. `test_wkv_triton.py` runs this file again under Triton's interpreter."""

import os

import pytest
import torch

from hf_pretrain.ops import wkv
from tests.ops.wkv.definition import assert_matches_definition, random_inputs, relative_error, results_and_gradients
from tests.overheads import speed_up_tritons_interpreter

if os.environ.get("TRITON_INTERPRET") == "1":
    BACKENDS = [("triton", "cpu")]
    speed_up_tritons_interpreter()
else:
    BACKENDS = [("reference", "cpu"), ("cpu", "cpu")]
    if torch.cuda.is_available():
        BACKENDS += [("reference", "cuda"), ("triton", "cuda")]


@pytest.fixture(params=BACKENDS, ids="-".join)
def run(request):
    """`wkv` on one back end and device, taking and returning CPU tensors."""
    backend, device = request.param

    def run(**inputs):
        output, state = wkv(**{name: x.to(device) for name, x in inputs.items()}, backend=backend)
        return output.cpu(), state.cpu()

    return run


def in_pieces(run, lengths):
    def run_pieces(time_decay, time_first, key, value):
        outputs, carried = [], {}
        for k, v in zip(key.split(lengths, 1), value.split(lengths, 1), strict=True):
            output, carried["state"] = run(time_decay=time_decay, time_first=time_first, key=k, value=v, **carried)
            outputs.append(output)
        return torch.cat(outputs, 1), carried["state"]

    return run_pieces


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 1, 5), (1, 16, 8), (2, 17, 33), (1, 15, 131), (2, 131, 3)], ids=str)
def test_awkward_shapes(run, shape):
    assert_matches_definition(run, random_inputs(*shape, state=True, mask=shape[1] > 1, reset=True))


@pytest.mark.parametrize("option", [None, "state", "mask", "reset"])
def test_each_option_alone(run, option):
    assert_matches_definition(run, random_inputs(3, 50, 9, **{option: True} if option else {}))


@pytest.mark.parametrize("shape", [(2, 0, 3), (0, 4, 3), (2, 4, 0)], ids=str)
def test_no_elements(run, shape):
    assert_matches_definition(run, random_inputs(*shape, state=True, mask=True, reset=True))


def test_padding_and_resets_around_chunk_edges(run):
    inputs = random_inputs(7, 48, 5, state=True)
    mask, reset = torch.ones(7, 48, dtype=torch.bool), torch.zeros(7, 48, dtype=torch.bool)
    mask[0] = mask[1, :20] = mask[2, 16:32] = mask[3, 30:] = False
    reset[1, 3] = reset[2, 20] = reset[3, 40] = True  # on padding
    reset[4, [0, 15, 16, 47]] = reset[5] = reset[6, 32] = True
    assert_matches_definition(run, inputs | {"mask": mask, "reset": reset})


def test_reset_on_padding_starts_the_next_token_afresh(run):
    inputs = random_inputs(1, 3, 4)
    output, _ = run(**inputs, mask=torch.tensor([[True, False, True]]), reset=torch.tensor([[False, True, False]]))
    assert not output[0, 1].any()
    torch.testing.assert_close(output[0, 2], inputs["value"][0, 2])


@pytest.mark.parametrize(
    ("parameters", "key", "value"),
    [
        (torch.bfloat16, torch.bfloat16, torch.bfloat16),
        (torch.float32, torch.float16, torch.float16),
        (torch.float32, torch.float32, torch.bfloat16),
    ],
    ids=str,
)
def test_half_precision_is_computed_in_fp32(run, parameters, key, value):
    inputs = random_inputs(2, 40, 11, state=True, mask=True, reset=True)
    dtypes = {"time_decay": parameters, "time_first": parameters, "key": key, "value": value}
    inputs |= {name: inputs[name].to(dtype) for name, dtype in dtypes.items()}
    output, state = run(**inputs)
    assert (output.dtype, state.dtype) == (value, torch.float32)
    assert_matches_definition(run, inputs)


def test_strided_inputs_are_read_and_left_alone(run):
    inputs = random_inputs(2, 20, 6, state=True, mask=True, reset=True)
    strided = {name: torch.stack([x, x], -1).transpose(0, -1).contiguous()[0] for name, x in inputs.items()}
    strided = {name: x.movedim(-1, 0) for name, x in strided.items()}
    strided["time_first"] = torch.stack([inputs["time_first"]] * 2, 1)[:, 0]
    assert not any(strided[name].is_contiguous() for name in inputs.keys() - {"time_decay"})
    assert_matches_definition(run, strided)
    assert all(torch.equal(strided[name], inputs[name]) for name in inputs)


def test_pieces_with_carried_state_equal_one_pass(run):
    assert_matches_definition(in_pieces(run, [18, 0, 1, 21]), random_inputs(2, 40, 7))


@pytest.mark.parametrize("offset", [-60_000, 1_000])
def test_large_keys_lose_no_accuracy(run, offset):
    inputs = random_inputs(1, 200, 8)
    inputs["key"] += offset
    inputs["time_decay"] = torch.linspace(-12, 1, 8)
    assert_matches_definition(in_pieces(run, [90, 110]), inputs, read_state=False)


def test_extreme_keys_and_decays(run):
    inputs = random_inputs(2, 40, 8)
    inputs["time_decay"] = torch.tensor([-200, -30, -3, 0, 3, 10, 90, 200.0])
    inputs["time_first"][[1, 4]] = torch.tensor([100, -100.0])
    inputs["key"][0] *= 50
    inputs["key"][1, [0, 9, 25]] = torch.tensor([-1e30, -torch.inf, 1e30])[:, None]
    assert_matches_definition(in_pieces(run, [30, 10]), inputs, read_state=False)


def test_a_score_too_large_to_decay_does_not_drain_the_state(run):
    inputs = random_inputs(1, 6, 4)
    inputs["time_decay"][:] = 4
    inputs["key"][:, 0] = 1e30
    output, _ = in_pieces(run, 1)(**inputs)
    torch.testing.assert_close(output, inputs["value"][:, :1].expand_as(output))


@pytest.mark.parametrize("name", ["time_decay", "time_first", "key", "value", "state"])
def test_nan_shows_in_its_own_channel(run, name):
    inputs = random_inputs(1, 20, 3, state=True)
    inputs[name][(0, 2, 1)[-inputs[name].dim() :]] = torch.nan
    assert run(**inputs)[0][0, -1].isnan().tolist() == [False, True, False]


def test_nan_stays_out_of_other_documents_and_is_ignored_in_padding(run):
    inputs = random_inputs(1, 40, 3, mask=True)
    inputs["mask"][0, 22] = True
    inputs["reset"] = torch.isin(torch.arange(40), torch.tensor([20, 26]))[None]
    clean = results_and_gradients(run, inputs)
    for name in ("key", "value"):
        inputs[name] = inputs[name].where(inputs["mask"][..., None], torch.nan)
        inputs[name][0, 22] = torch.nan
    spoilt = results_and_gradients(run, inputs)
    others = [*range(20), *range(26, 40)]
    for name in ("output", "grad key", "grad value"):
        assert spoilt[name][0, 22].isnan().all()
        assert relative_error(spoilt[name][:, others], clean[name][:, others]) < 1e-6, name
