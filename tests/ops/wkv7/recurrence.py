"""RWKV-7's recurrence as its equations read, in fp64, and inputs to compare the back ends with it on."""

import itertools
import math

import torch
from torch.nn import functional as F

VECTORS = ["receptance", "log_decay", "key", "value", "alpha", "beta"]
STRONGEST_DECAY = -math.exp(-0.5)


def definition(receptance, log_decay, key, value, alpha, beta, state=None, mask=None, reset=None, start_state=None):
    batch, time, heads, size = key.shape
    start_state = key.new_zeros(heads, size, size) if start_state is None else start_state
    states = list(start_state.expand(batch, -1, -1, -1) if state is None else state)
    tokens = [x.flatten(0, 1)[..., None].unbind() for x in (receptance, log_decay, key, value, alpha, beta)]
    outputs = []
    for (row, t), r, log_w, k, v, a, b in zip(itertools.product(range(batch), range(time)), *tokens, strict=True):
        if reset is not None and reset[row, t]:
            states[row] = start_state
        if mask is None or mask[row, t]:
            states[row] = states[row] @ (log_w[..., 0].exp().diag_embed() + a @ b.mT) + v @ k.mT
            outputs.append(states[row] @ r)
        else:
            outputs.append(torch.zeros_like(v))
    return torch.stack(outputs).view_as(value), torch.stack(states)


def random_inputs(batch, time, heads, size, *options):
    """Vectors as the model makes them, with heads of very different decays, and the optional arguments named."""
    torch.manual_seed(0)
    receptance, key, value, removed, rate, decay = torch.randn(6, batch, time, heads, size)
    removed = F.normalize(removed, dim=-1)
    log_decay = STRONGEST_DECAY * (decay + torch.linspace(-6, 4, heads)[:, None]).sigmoid()
    vectors = receptance, log_decay, key, value, -removed, removed * rate.sigmoid()
    optional = {
        "state": torch.randn(batch, heads, size, size),
        "start_state": torch.randn(heads, size, size),
        "mask": torch.rand(batch, time) < 0.8,
        "reset": torch.rand(batch, time) < 0.04,
    }
    return dict(zip(VECTORS, vectors, strict=True)) | {name: optional[name] for name in options}


def hard_inputs(time, size):
    """Four heads: no decay, the strongest, and each again with one key that every token all but removes."""
    inputs = random_inputs(1, time, 4, size, "state")
    inputs["log_decay"][:, :, 0::2], inputs["log_decay"][:, :, 1::2] = 0, STRONGEST_DECAY
    repeated = inputs["alpha"][:, :1, 2:].clone()
    inputs["alpha"][:, :, 2:], inputs["beta"][:, :, 2:], inputs["key"][:, :, 2:] = repeated, -0.999 * repeated, repeated
    return inputs


def results_and_gradients(function, inputs):
    floats = {name: x.detach().requires_grad_() for name, x in inputs.items() if x.is_floating_point()}
    results = function(**inputs | floats)
    generator = torch.Generator().manual_seed(1)
    directions = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in results]
    gradients = torch.autograd.grad(results, list(floats.values()), directions, materialize_grads=True)
    return {name: x.detach() for name, x in zip(["output", "new state", *floats], [*results, *gradients], strict=True)}


def errors(function, inputs):
    """The relative RMS error of each result and gradient, in its worst head."""
    exact = {name: x.cpu().double() if x.is_floating_point() else x.cpu() for name, x in inputs.items()}
    expected, found = results_and_gradients(definition, exact), {}
    for name, actual in results_and_gradients(function, inputs).items():
        assert actual.shape == expected[name].shape, name
        head_axis = -3 if "state" in name else -2
        difference, wanted = (
            x.movedim(head_axis, 0).flatten(1).norm(dim=1) for x in (actual.cpu() - expected[name], expected[name])
        )
        found[name] = float((difference / wanted.where(wanted > 0, 1)).max())
    return found


def assert_exact(function, inputs, tolerance=1e-4):
    found = errors(function, inputs)
    wrong = {name: error for name, error in found.items() if not error < tolerance}
    assert not wrong, wrong
