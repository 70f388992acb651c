"""WKV as it is defined, in fp64 and quadratic time, and the means to compare an implementation with it."""

import torch

DIFFERENTIABLE = ("time_decay", "time_first", "key", "value", "state")


def definition(time_decay, time_first, key, value, state=None, *, mask=None, reset=None):
    """Every output is a softmax over scores. The old state is one more source, and the new state one more reader."""
    batch, time, channels = key.shape
    mask = torch.ones(batch, time, dtype=torch.bool) if mask is None else mask
    reset = torch.zeros(batch, time, dtype=torch.bool) if reset is None else reset
    state = key.new_zeros(batch, 3, channels) if state is None else state
    no = torch.zeros(batch, 1, dtype=torch.bool)

    # Source 0 is the old state and source s + 1 is token s. Reader t is token t and reader `time` is the new state.
    numerators = torch.cat([state[:, :1], value], 1)
    denominators = torch.cat([state[:, 1:2], torch.ones_like(value)], 1)
    keys = torch.cat([state[:, 2:], key], 1)
    reader, source = torch.arange(time + 1)[:, None], torch.arange(time + 1)
    real_before = torch.cat([no, mask], 1).cumsum(1)
    distance = (real_before[:, :, None] - real_before[:, None]).clamp(min=0)
    same_document = torch.cat([reset, no], 1).cumsum(1)[:, :, None] == torch.cat([no, reset], 1).cumsum(1)[:, None]
    exists = torch.cat([~no, mask], 1)[:, :, None] & (denominators > 0)
    visible = (same_document & (source <= reader + 1))[..., None] & exists[:, None]

    scores = keys[:, None] + torch.where(
        (source == reader + 1)[..., None], time_first, -distance[..., None] * time_decay.exp()
    )
    scores = scores.where(visible, -1e300)
    best = scores.amax(2)
    weights = (scores - best[:, :, None]).exp() * visible
    numerator, denominator = (weights * numerators[:, None]).sum(2), (weights * denominators[:, None]).sum(2)
    output = numerator[:, :-1] / denominator[:, :-1].where(mask[..., None], 1) * mask[..., None]
    return output, torch.stack([numerator[:, -1], denominator[:, -1], best[:, -1]], 1)


def random_inputs(batch, time, channels, *, state=False, mask=False, reset=False):
    torch.manual_seed(0)
    inputs = {
        "time_decay": torch.empty(channels).uniform_(-5, 3),
        "time_first": torch.randn(channels),
        "key": 2 * torch.randn(batch, time, channels),
        "value": torch.randn(batch, time, channels),
    }
    if state:
        inputs["state"] = torch.randn(batch, 3, channels)
        inputs["state"][:, 1].uniform_(1, 3)
    if mask:
        inputs["mask"] = torch.rand(batch, time) < 0.7
    if reset:
        inputs["reset"] = torch.rand(batch, time) < 0.04
    return inputs


def results_and_gradients(function, inputs, *, read_state=True):
    """Name every result, and every gradient of a fixed random loss on those results."""
    leaves = {name: inputs[name].detach().requires_grad_() for name in DIFFERENTIABLE if name in inputs}
    output, state = function(**inputs | leaves)
    results = {"output": output}
    if read_state:
        numerator, denominator, score = state.unbind(1)
        results |= {"numerator": numerator, "denominator": denominator, "score": score.masked_fill(denominator == 0, 0)}
    generator = torch.Generator().manual_seed(1)
    # Eighths, so that every dtype receives the same gradient.
    loss = sum((x * torch.randint(-16, 17, x.shape, generator=generator).to(x) / 8).sum() for x in results.values())
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return results | {f"grad {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}


def relative_error(actual, expected):
    """RMS error over RMS size. Where the exact answer is all zeros, the error itself."""
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).norm() / (expected.norm() or 1))


def assert_matches_definition(function, inputs, *, read_state=True):
    exact_inputs = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    expected = results_and_gradients(definition, exact_inputs, read_state=read_state)
    for name, actual in results_and_gradients(function, inputs, read_state=read_state).items():
        assert actual.shape == expected[name].shape, name
        # A 16-bit result is one rounding away from an fp32 one.
        tolerance = max(1e-5, torch.finfo(actual.dtype).eps)
        assert relative_error(actual, expected[name]) < tolerance, name
