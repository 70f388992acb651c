import pytest
import torch

from hf_pretrain.errors import InputError
from hf_pretrain.models.plain_wkv import decay_per_token
from hf_pretrain.ops import wkv
from hf_pretrain.ops.wkv import choose_backend, dispatch
from hf_pretrain.ops.wkv.custom_op import fused_wkv
from tests.ops.wkv.definition import DIFFERENTIABLE, assert_matches_definition, random_inputs, results_and_gradients

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def everything(time=20, device="cpu", dtype=torch.float32):
    inputs = random_inputs(2, time, 3, state=True, mask=True, reset=True)
    return {name: x.to(device, dtype if x.is_floating_point() else None) for name, x in inputs.items()}


def test_choice_by_device(monkeypatch):
    monkeypatch.setattr(dispatch, "_INSTALLED", {"cpu", "triton"})
    assert [choose_backend(torch.device(name)) for name in ("cpu", "cuda:1", "mps")] == ["cpu", "triton", "reference"]
    monkeypatch.setattr(dispatch, "_INSTALLED", {"cpu"})
    assert choose_backend(torch.device("cuda")) == "reference"


def test_fp64_uses_the_reference_and_says_so_once(caplog):
    inputs = everything(time=5, dtype=torch.float64)
    leaves = [inputs.pop(name).requires_grad_() for name in DIFFERENTIABLE]
    assert torch.autograd.gradcheck(lambda *leaves: wkv(*leaves, **inputs), leaves)
    assert caplog.text.count("do not compute in fp64") == 1


def test_forward_mode_derivatives_use_the_reference(caplog):
    inputs = everything(time=5)
    value = inputs.pop("value")
    del inputs["state"]  # the output is then linear in the value
    output, tangent = torch.func.jvp(lambda value: wkv(**inputs, value=value)[0], (value,), (value,))
    torch.testing.assert_close(tangent, output)
    assert "forward-mode" in caplog.text


def test_a_device_without_a_kernel_uses_the_reference(caplog):
    assert wkv(**everything(time=2, device="meta"))[0].shape == (2, 2, 3)
    assert "no kernel for meta" in caplog.text


def test_missing_package(monkeypatch, caplog):
    monkeypatch.setattr(dispatch, "_INSTALLED", set())
    with pytest.raises(InputError, match=r"pip install 'hf_pretrain\[triton\]'"):
        wkv(**everything(), backend="triton")
    assert_matches_definition(wkv, everything())
    assert "pip install numba" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"backend": "tritn"}, "Did you mean triton"),
        ({"key": torch.zeros(20, 3)}, r"key must be \(batch, time, channels\)"),
        ({"value": torch.zeros(2, 19, 3)}, r"value must have shape \(2, 20, 3\)"),
        ({"time_first": torch.zeros(1, 1, 3)}, r"time_first must have shape \(3,\)"),
        ({"state": torch.zeros(1, 3, 3)}, r"state must have shape \(2, 3, 3\)"),
        ({"reset": torch.zeros(2, 21, dtype=torch.bool)}, r"reset must have shape \(2, 20\)"),
        ({"mask": torch.ones(2, 20, dtype=torch.long)}, r"pass mask.bool\(\)"),
        ({"value": torch.ones(2, 20, 3, dtype=torch.long)}, "value must be floating-point"),
        ({"time_decay": torch.zeros(3, device="meta")}, "time_decay is on meta"),
        ({"backend": "cpu", "key": torch.zeros(2, 20, 3, dtype=torch.float64)}, "fp64"),
        ({"backend": "cpu", **everything(device="meta")}, "the tensors are on meta"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(InputError, match=message):
        wkv(**everything() | change)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("time", "dtype"), [(20, torch.float32), (1, torch.bfloat16), (0, torch.float32)], ids=str)
def test_operator_registration(device, time, dtype):
    decay, bonus, key, value, state, mask, reset = everything(time, device).values()
    leaves = [x.requires_grad_() for x in (decay_per_token(decay), bonus, key.to(dtype), value.to(dtype), state)]
    torch.library.opcheck(fused_wkv, (*leaves, mask, reset, choose_backend(torch.device(device))))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_autocast_changes_nothing(device, backend):
    inputs = everything(device=device)
    inputs |= {name: inputs[name].bfloat16() for name in ("key", "value")}
    expected = results_and_gradients(wkv, inputs | {"backend": backend})
    with torch.autocast(device, torch.bfloat16):
        actual = results_and_gradients(wkv, inputs | {"backend": backend})
    for name in expected:
        torch.testing.assert_close(actual[name], expected[name], rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_compiles_to_one_graph_for_all_lengths(device):
    torch.compiler.reset()
    compiled = torch.compile(wkv, fullgraph=True, dynamic=True, backend="aot_eager")
    for time, stance in ((20, "default"), (57, "fail_on_recompile")):
        inputs = everything(time, device)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(results_and_gradients(compiled, inputs), results_and_gradients(wkv, inputs))


def test_the_fallback_notice_does_not_break_the_graph(caplog):
    torch.compiler.reset()
    torch.compile(wkv, fullgraph=True, backend="eager")(**everything(time=2, dtype=torch.float64))
    assert "slow PyTorch loop" in caplog.text


def test_the_state_can_be_changed_before_backward():
    inputs = everything()
    inputs["key"].requires_grad_()
    output, state = wkv(**inputs)
    state.zero_()
    output.sum().backward()
    assert inputs["key"].grad.any()
