"""Packed equals separate, padded equals unpadded, and cached equals a full pass."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import AttentionInterface, AttentionMaskInterface, StaticCache

from hf_pretrain.models.decoder_masks import alibi_slopes, with_alibi

LENGTHS = [4, 1, 8]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]


@pytest.fixture(params=["sdpa", "eager"])
def model(request, variant, make_model):
    return make_model(variant, request.param)


def separately(model, ids):
    return torch.cat([model(document).logits for document in ids.split(LENGTHS, dim=1)], dim=1)


def test_packed_equals_separate_whatever_the_cache_and_mask(model, ids):
    expected, ones = separately(model, ids), torch.ones_like(ids)
    for options in [
        {"use_cache": False},
        {"use_cache": True},
        {"use_cache": False, "attention_mask": ones},
        {"use_cache": True, "attention_mask": ones},
        {"cache": StaticCache(model.config, max_cache_len=20)},
    ]:
        assert_close(model(ids, position_ids=POSITIONS, **options).logits, expected)


def test_packed_rows_may_be_padded(model, ids):
    padded, mask, positions = (F.pad(each, (2, 3)) for each in (ids, torch.ones_like(ids), POSITIONS))
    assert_close(model(padded, mask, positions).logits[:, 2:-3], separately(model, ids))


@pytest.mark.parametrize("holes", [[0, 1], [11, 12], [3, 4, 9]])
def test_padded_equals_unpadded(model, ids, holes):
    mask = torch.ones_like(ids).index_fill(1, torch.tensor(holes), 0)
    real = mask[0].bool()
    logits = model(ids, mask, position_ids=(mask.cumsum(1) - 1) * mask).logits
    assert_close(logits[:, real], model(ids[:, real]).logits)
    assert logits.isfinite().all()


def test_cached_equals_a_full_pass(model, ids):
    cache, logits = None, []
    for part in ids.split([5, 1, 7], dim=1):
        output = model(part, cache=cache)
        cache = output.cache
        logits.append(output.logits)
    assert_close(torch.cat(logits, dim=1), model(ids).logits)


@pytest.mark.parametrize("cache", [None, "static"])
def test_padded_generation_equals_each_prompt_alone(model, ids, cache):
    mask = (torch.arange(13) >= torch.tensor([[0], [4], [12]])).long()
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    together = model.generate(ids * mask, attention_mask=mask, cache_implementation=cache, **options)
    for row in range(3):
        text = together.sequences[row, -4 - mask[row].sum() : -1]
        assert_close(torch.stack(together.logits)[:, row], model(text[None]).logits[0, -4:])


def test_hidden_states_and_attentions_are_recorded(variant, make_model, ids):
    output = make_model(variant, "eager")(ids, output_hidden_states=True, output_attentions=True)
    assert len(output.hidden_states) == 3
    assert [weights.shape for weights in output.attentions] == [(3, 3, 13, 13)] * 2


def test_alibi_slopes():
    assert_close(alibi_slopes(4), 2 ** -torch.tensor([2.0, 4, 6, 8]))
    assert_close(alibi_slopes(40), 2 ** -torch.cat([torch.arange(1, 33) / 4, torch.arange(1, 16, 2) / 8]))


def test_alibi_is_exact_near_the_query_in_half_precision():
    everything = torch.ones(1, 1, 1, 4096, dtype=torch.bool)
    bias = with_alibi(everything, torch.tensor([0.5]), None, past=4095, dtype=torch.bfloat16)
    assert bias.flatten()[-3:].tolist() == [-1, -0.5, 0]


def test_per_document_attention_gets_the_slopes_and_no_bias(make_model, ids, monkeypatch):
    def attend(module, query, key, value, mask, *, alibi_slopes, **kwargs):
        assert mask is None and alibi_slopes.dtype == torch.float32
        ahead = torch.arange(13) - torch.arange(13)[:, None]
        bias = (alibi_slopes[:, None, None] * ahead).masked_fill(ahead > 0, -torch.inf)
        return F.scaled_dot_product_attention(query, key, value, bias).transpose(1, 2), None

    monkeypatch.setitem(AttentionInterface._global_mapping, "per_document", attend)
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, "per_document", lambda **_: None)
    model = make_model("baichuan2_alibi")
    expected = model(ids).logits
    model.config._attn_implementation = "per_document"
    assert_close(model(ids).logits, expected)


@pytest.mark.parametrize("attention", ["flash_attention_2", "flex_attention"])
def test_attention_that_would_drop_alibi_is_refused(make_model, ids, attention):
    model = make_model("baichuan2_alibi")
    model.config._attn_implementation = attention
    with pytest.raises(ValueError, match="would drop this model's ALiBi"):
        model(ids)
