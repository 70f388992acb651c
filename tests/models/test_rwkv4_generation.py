import pytest
import torch
from torch.testing import assert_close


def greedy(model, prompt, count):
    """Decoding by full forward passes."""
    for _ in range(count):
        token = model(prompt[None], use_cache=False).logits[0, -1].argmax()
        prompt = torch.cat([prompt, token[None]])
    return prompt[-count:]


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("padding", [[0, 0, 0], [0, 3, 12]])
def test_batched_generation_equals_the_full_forward(model, ids, padding, use_cache):
    mask = torch.arange(13) >= torch.tensor(padding)[:, None]
    output = model.generate(
        ids * mask,
        attention_mask=mask.long(),
        max_new_tokens=7,
        use_cache=use_cache,
        return_dict_in_generate=True,
        output_logits=True,
    )
    for row, real, sequence, logits in zip(ids, mask, output.sequences, torch.stack(output.logits, 1), strict=True):
        assert_close(sequence[13:], greedy(model, row[real], 7))
        assert_close(logits, model(torch.cat([row[real], sequence[13:-1]])[None]).logits[0, -7:])


def test_cached_beam_search_equals_uncached(model, ids):
    mask = (torch.arange(13) >= torch.tensor([[0], [3], [8]])).long()
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 7, "pad_token_id": 0}
    cached, uncached = (
        model.generate(
            ids, attention_mask=mask, use_cache=use_cache, return_dict_in_generate=True, output_scores=True, **options
        )
        for use_cache in (True, False)
    )
    assert_close(cached.sequences, uncached.sequences)
    assert_close(cached.sequences_scores, uncached.sequences_scores)


def test_generation_reads_each_token_once(make_model, ids):
    model, lengths = make_model(), []
    model.get_input_embeddings().register_forward_pre_hook(lambda module, inputs: lengths.append(inputs[0].shape[1]))
    model.generate(ids, max_new_tokens=3)
    assert lengths == [13, 1, 1]


def test_generation_goes_on_from_a_returned_cache(model, ids):
    first = model.generate(ids, max_new_tokens=3, return_dict_in_generate=True)
    assert_close(
        model.generate(first.sequences, cache=first.cache, max_new_tokens=4), model.generate(ids, max_new_tokens=7)
    )
