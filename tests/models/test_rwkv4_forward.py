"""However the tokens are laid out or fed in, the model computes the same."""

import copy
import itertools

import pytest
import torch
from torch.testing import assert_close
from transformers import DynamicCache, RwkvConfig, RwkvForCausalLM

MASK = torch.tensor(
    [
        [0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1],
        [1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0],
        [1, 1, 1, 0, 0, 0, 0, 0, 0, 1, 0, 1, 1],
    ]
).bool()
LENGTHS = [4, 1, 8]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]


def test_equals_transformers_rwkv(make_model, ids, gradients):
    sizes = {"attention_hidden_size": 12, "intermediate_size": 24}
    model = make_model(**sizes)
    stock = RwkvForCausalLM(RwkvConfig(vocab_size=19, hidden_size=16, num_hidden_layers=2, **sizes))
    stock.load_state_dict(model.state_dict())
    ours, theirs = model(ids, labels=ids), stock(ids, labels=ids, use_cache=False)
    assert_close(ours.logits, theirs.logits)
    assert_close(gradients(model, ours.loss), gradients(stock, theirs.loss))


def test_head_qk_equals_its_definition(make_model, ids):
    model = make_model(head_qk_dim=6)
    hidden = model.rwkv(ids).last_hidden_state
    expected, queries, keys = model.head(hidden), model.head_q(hidden), model.head_k(hidden)
    for row, now in itertools.product(range(3), range(13)):
        for then in range(max(0, now - 4), now + 1):
            expected[row, now, ids[row, then]] += queries[row, now] @ keys[row, then] / 6
    assert_close(model(ids).logits, expected)


def test_ffn_pre_sees_one_token_back_in_each_channel_mix(make_model, ids):
    model = make_model(ffn_pre=True, num_hidden_layers=1)
    last = model(ids).logits[:, -1]
    assert_close(model(ids[:, -3:]).logits[:, -1], last)
    assert not torch.allclose(model(ids[:, -2:]).logits[:, -1], last, atol=1e-3)


@pytest.mark.parametrize("position_ids", [None, (MASK.cumsum(1) - 1) * MASK], ids=["no_positions", "generate's"])
def test_padded_equals_unpadded(model, ids, position_ids, gradients):
    padded = model(ids, MASK.long(), position_ids, labels=ids, num_items_in_batch=10)
    rows = [row[real][None] for row, real in zip(ids, MASK, strict=True)]
    alone = [model(row, labels=row, num_items_in_batch=10) for row in rows]
    assert_close(padded.logits[MASK], torch.cat([output.logits[0] for output in alone]))
    loss = sum(output.loss for output in alone)
    assert_close(padded.loss, loss)
    assert_close(gradients(model, padded.loss), gradients(model, loss))


def test_a_row_of_padding_is_harmless(model, ids, gradients):
    output = model(ids, torch.zeros_like(ids), labels=ids)
    assert output.logits.isfinite().all()
    assert not any(gradient.any() for gradient in gradients(model, output.loss).values())
    assert_close(model(ids, cache=output.cache).logits, model(ids).logits)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("with_mask", [False, True])
def test_packed_equals_separate(model, ids, use_cache, with_mask, gradients):
    mask = torch.ones_like(ids) if with_mask else None
    packed = model(ids, mask, POSITIONS, labels=ids, use_cache=use_cache, num_items_in_batch=30)
    alone = [model(document, labels=document, num_items_in_batch=30) for document in ids.split(LENGTHS, dim=1)]
    assert_close(packed.logits, torch.cat([output.logits for output in alone], dim=1))
    assert_close(gradients(model, packed.loss), gradients(model, sum(output.loss for output in alone)))


@pytest.mark.parametrize("pieces", [[1] * 13, [2, 7, 4]], ids=["tokens", "segments"])
@pytest.mark.parametrize(("mask", "positions"), [(None, None), (MASK, None), (None, POSITIONS), (MASK, POSITIONS)])
def test_cached_equals_full(model, ids, pieces, mask, positions):
    cache, logits = None, []
    for start, end in itertools.pairwise([0, *itertools.accumulate(pieces)]):
        output = model(
            ids[:, start:end],
            None if mask is None else mask[:, :end],
            None if positions is None else positions[:, start:end],
            cache,
        )
        cache = output.cache
        logits.append(output.logits)
    assert cache.get_seq_length() == 13
    assert_close(torch.cat(logits, dim=1), model(ids, mask, positions).logits)


@pytest.mark.parametrize("training", [False, True])
def test_gradients_flow_through_the_cache(model, ids, training, gradients):
    first = model.train(training)(ids[:, :6], use_cache=True)
    second = model(ids[:, 6:], cache=first.cache)
    expected = gradients(model, model(ids).logits[:, 6:].square().mean())
    assert_close(gradients(model, second.logits.square().mean()), expected)


def test_a_detached_cache_ends_the_graph(model, ids):
    first = model(ids[:, :6], labels=ids[:, :6])
    first.loss.backward()
    second = model(ids[:, 6:], labels=ids[:, 6:], cache=first.cache.detach())
    second.loss.backward()
    assert_close(second.logits, model(ids).logits[:, 6:])


@torch.no_grad()
def test_the_callers_cache_is_left_alone(model, ids):
    cache = model(ids[:, :6]).cache
    before = copy.deepcopy(cache)
    model(ids[:, 6:], cache=cache)
    assert_close((cache.blocks, cache.copy_window), (before.blocks, before.copy_window), rtol=0, atol=0)


def test_the_cache_can_be_repeated_reset_and_given_by_its_older_name(model, ids):
    cache = model(ids[:, :6]).cache
    cache.batch_repeat_interleave(2)
    twice = ids.repeat_interleave(2, dim=0)
    assert_close(model(twice[:, 6:], past_key_values=cache).logits, model(twice).logits[:, 6:])
    cache.reset()
    assert_close(model(ids, cache=cache).logits, model(ids).logits)


def test_every_form_of_logits_to_keep(model, ids):
    full, each = model(ids).logits, torch.tensor([[0, 3], [12, 1], [5, 5]])
    assert_close(model(ids, logits_to_keep=2).logits, full[:, -2:])
    assert_close(model(ids, logits_to_keep=each[1]).logits, full[:, each[1]])
    assert_close(model(ids, logits_to_keep=each).logits, full.take_along_dim(each[..., None], dim=1))
    assert_close(model(ids, logits_to_keep=MASK).logits, full[MASK])


def test_the_output_layer_runs_once_and_gives_the_logits(make_model, ids):
    model, seen = make_model(), []
    model.get_output_embeddings().register_forward_hook(lambda module, inputs, output: seen.append(output))
    logits = model(ids, labels=ids).logits
    assert len(seen) == 1 and seen[0] is logits


def test_embeddings_in_and_hidden_states_out(make_model, ids):
    model = make_model()
    output = model(inputs_embeds=model.get_input_embeddings()(ids), output_hidden_states=True)
    assert len(output.hidden_states) == 3
    assert_close(model.head(output.hidden_states[-1]), model(ids, return_dict=False)[0])


def test_inputs_that_cannot_work_are_refused(make_model, ids):
    model = make_model(head_qk_dim=6)
    with pytest.raises(ValueError, match="exactly one"):
        model()
    with pytest.raises(ValueError, match="needs input_ids"):
        model(inputs_embeds=torch.zeros(1, 2, 16))
    with pytest.raises(ValueError, match="position_ids"):
        model(ids, torch.ones(3, 1, 13, 13))
    with pytest.raises(TypeError, match="DynamicCache"):
        model(ids, cache=DynamicCache())


def test_a_deep_fp16_model_does_not_overflow(make_model, ids):
    model = make_model(num_hidden_layers=24)
    with torch.no_grad():
        for block in model.rwkv.blocks:
            block.feed_forward.value.weight.abs_().mul_(300)
    expected = model(ids, output_hidden_states=True)
    assert expected.hidden_states[-2].abs().max() > torch.finfo(torch.float16).max
    logits = model.half()(ids).logits
    assert logits.dtype == torch.float16
    assert_close(logits.float(), expected.logits, atol=0.03, rtol=0)
