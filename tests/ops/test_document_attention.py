import pytest
import torch
import torch.nn.functional as F

from hf_pretrain.ops import DocumentLayout, document_attention
from hf_pretrain.ops.document_attention import plain_document_attention, with_alibi_columns

SLOPES = torch.tensor([0.5, 0.25, 0.06, 0.004])
LAYOUTS = {"one": [13], "uneven": [5, 1, 9, 9, 2], "many": [3, 1, 4, 2] * 40, "long": [600, 7]}


def problem(lengths, key_heads=4, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(sum(lengths), heads, 8, dtype=dtype, requires_grad=True) for heads in (4, key_heads, key_heads)]


def results(function, inputs, lengths, **options):
    output = function(*inputs, DocumentLayout(lengths), **options)
    weights = torch.arange(output.numel()).view_as(output).sin()
    return output, *torch.autograd.grad((output * weights).sum(), inputs)


@pytest.mark.parametrize("lengths", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize(
    "options", [{}, {"scale": 0.7}, {"alibi_slopes": SLOPES}, {"window": 3}, {"window": 8, "alibi_slopes": SLOPES}]
)
def test_equals_the_reference(lengths, key_heads, options):
    inputs = problem(lengths, key_heads)
    torch.testing.assert_close(
        results(document_attention, inputs, lengths, **options),
        results(plain_document_attention, inputs, lengths, **options),
    )


@pytest.mark.parametrize("slopes", [None, SLOPES])
def test_bf16_stays_accurate_far_into_a_document(slopes):
    inputs = problem([600, 7], dtype=torch.float32)
    exact = results(plain_document_attention, inputs, [600, 7], alibi_slopes=slopes)
    with torch.autocast("cpu", torch.bfloat16):
        fast = results(document_attention, inputs, [600, 7], alibi_slopes=slopes)
    assert fast[0].dtype == torch.bfloat16
    for actual, expected in zip(fast, exact, strict=True):
        assert (actual - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("slopes", [None, SLOPES])
def test_dropout_drops_weights_and_keeps_their_mean(slopes):
    query, key, value = problem(LAYOUTS["many"])
    layout = DocumentLayout(LAYOUTS["many"])
    sums = document_attention(query, key, torch.ones_like(value), layout, dropout=0.5, alibi_slopes=slopes)
    assert sums.std() > 0.3
    assert sums.mean().item() == pytest.approx(1, abs=0.06)


def test_many_short_documents_take_one_call_for_each_length(monkeypatch):
    calls, attend = [], F.scaled_dot_product_attention
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda q, *a, **k: calls.append(len(q)) or attend(q, *a, **k)
    )
    document_attention(*problem(LAYOUTS["many"]), DocumentLayout(LAYOUTS["many"]))
    assert calls == [40] * 4


def test_a_document_starts_with_a_row_or_a_break_in_the_positions():
    layout = DocumentLayout.from_position_ids(torch.tensor([[0, 1, 0, 0, 1], [2, 3, 4, 0, 1]]))
    assert layout.lengths == [2, 1, 2, 3, 2]
    assert layout.offsets.tolist() == [0, 2, 3, 5, 8, 10]


def test_a_layout_of_other_tokens_is_refused():
    with pytest.raises(ValueError, match="layout has 4 tokens"):
        document_attention(*problem([5]), DocumentLayout([4]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_alibi_columns_hold_the_bias_at_any_position(dtype):
    positions = torch.tensor([0, 1, 255, 256, 257, 4095, 65535, 65536, 1_000_003])
    slopes = 128**0.5 * torch.tensor([2**-0.25, 0.3, 2**-7.9])
    query, key = with_alibi_columns(
        torch.zeros(9, 3, 8, dtype=dtype), torch.zeros(9, 1, 8, dtype=dtype), positions, slopes
    )
    assert query.shape[2] == key.shape[2] == 16
    scores = query[0].double() @ key[:, 0].double().T
    torch.testing.assert_close(scores, slopes[:, None].double() * positions, rtol=2**-15, atol=0)


def test_flash_attentions_private_operators_take_what_we_pass():
    def names(operator):
        return " ".join(argument.name for argument in operator.default._schema.arguments)

    shared = "cum_seq_q cum_seq_k max_q max_k dropout_p is_causal"
    options = "scale window_size_left window_size_right"
    forward, backward = torch.ops.aten._flash_attention_forward, torch.ops.aten._flash_attention_backward
    assert names(forward).startswith(f"query key value {shared} return_debug_mask {options}")
    assert names(backward) == f"grad_out query key value out logsumexp {shared} rng_state unused {options}"
    assert [result.name for result in forward.default._schema.returns][:3] == [
        "output",
        "softmax_logsumexp",
        "rng_state",
    ]
