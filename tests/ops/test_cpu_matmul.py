import pytest
import torch
import torch.nn.functional as F

from hf_pretrain.ops.cpu_matmul import linear
from tests.ops.onednn import force_onednn


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("outputs", [3, 12])
@pytest.mark.parametrize("second_order", [False, True])
@pytest.mark.parametrize("unsplit_gradient", [20, 60, 100])
def test_equals_a_linear_layer(transposed, outputs, second_order, unsplit_gradient, monkeypatch):
    matmuls = force_onednn(monkeypatch)
    monkeypatch.setattr("hf_pretrain.ops.cpu_matmul._MAX_UNSPLIT_GRADIENT", unsplit_gradient)
    torch.manual_seed(0)
    shapes = (2, 5, 7), (7, outputs) if transposed else (outputs, 7), (outputs,)
    inputs = values, weight, bias = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def results(output):
        gradients = torch.autograd.grad(output.sin().sum(), inputs, create_graph=second_order)
        return output, torch.autograd.grad(sum(map(torch.norm, gradients)), inputs) if second_order else gradients

    actual = results(linear(*inputs, transposed=transposed))
    assert matmuls.call_count >= 3
    torch.testing.assert_close(actual, results(F.linear(values, weight.T if transposed else weight, bias)))


@pytest.mark.parametrize(("rows", "width", "taken"), [(1, 1024, False), (4, 1024, True), (64, 256, False)])
def test_few_rows_take_onednn_only_through_a_large_layer(rows, width, taken, monkeypatch):
    matmuls = force_onednn(monkeypatch)
    monkeypatch.setattr("hf_pretrain.ops.cpu_matmul._MIN_MULTIPLICATIONS", 2**27)
    linear(torch.ones(rows, 1, width), torch.ones(width, width))
    assert matmuls.called == taken
