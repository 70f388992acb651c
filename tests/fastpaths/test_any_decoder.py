"""The loss is next-token cross-entropy, padding changes nothing, and a model that cannot learn that way is refused."""

import pytest
import torch
import torch.nn.functional as F

from hf_pretrain import CausalLMTrainer, InputError, PackingCollator
from tests.every_model.tiny import tiny_model
from tests.trainers.decoders import assert_same_weights, decoder, documents, separate_loss, stepped

EXAMPLES = documents([9, 5, 2])
ROUTER_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


def next_token_loss(model, label_smoothing=0.0):
    rows = [torch.tensor(example["input_ids"]) for example in EXAMPLES]
    logits = torch.cat([model(ids[None]).logits[0, :-1] for ids in rows])
    return F.cross_entropy(logits, torch.cat([ids[1:] for ids in rows]), label_smoothing=label_smoothing)


def with_loss(model, function):
    """The model, with `function(logits, labels)` as its own loss."""
    forward = model.forward

    def forward_with_loss(input_ids, labels=None, shift_labels=None, **inputs):
        outputs = forward(input_ids, **inputs)
        outputs.loss = None if labels is None else function(outputs.logits, labels)
        return outputs

    model.forward = forward_with_loss
    return model


def unshifted(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def padded(rows, position_ids=None):
    """A batch in which the id 0 is padding."""
    ids = torch.tensor(rows)
    batch = {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}
    return batch if position_ids is None else batch | {"position_ids": torch.tensor(position_ids)}


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("return_outputs", [False, True])
def test_a_loss_that_does_not_shift_predicts_the_next_token(smoothing, return_outputs, arguments):
    model = decoder("bart")
    trainer = CausalLMTrainer(model, arguments(label_smoothing_factor=smoothing))
    loss = trainer.compute_loss(model, PackingCollator(20)(EXAMPLES), return_outputs)
    torch.testing.assert_close(loss[0] if return_outputs else loss, next_token_loss(model, smoothing))


def test_such_a_loss_keeps_its_penalty(arguments):
    model = decoder("llama")
    with_loss(model, lambda logits, labels: unshifted(logits, labels) + model.model.norm.weight.square().sum())
    loss = CausalLMTrainer(model, arguments()).compute_loss(model, PackingCollator(20)(EXAMPLES))
    torch.testing.assert_close(loss, next_token_loss(model) + model.model.norm.weight.square().sum())


@pytest.mark.parametrize(
    "own_loss",
    [
        lambda logits, labels: unshifted(logits[:, :-2], labels[:, 2:]),
        lambda logits, labels: unshifted(logits[:, :-1], labels[:, 1:], reduction="sum"),
        lambda logits, labels: None,
    ],
)
def test_any_other_loss_is_replaced_with_a_notice(own_loss, arguments, caplog):
    model = with_loss(decoder("llama"), own_loss)
    loss = CausalLMTrainer(model, arguments()).compute_loss(model, PackingCollator(20)(EXAMPLES))
    torch.testing.assert_close(loss, next_token_loss(model))
    assert "own loss is not the cross-entropy" in caplog.text


@pytest.mark.parametrize("bf16", [False, True])
def test_the_shift_is_found_in_a_new_model(bf16, arguments, caplog):
    """Its logits are nearly uniform, so every choice of labels has about the same loss."""
    model, expected = (decoder("bart", noise=0, tie_word_embeddings=False) for _ in range(2))
    CausalLMTrainer(model, arguments(max_steps=1, bf16=bf16), train_dataset=EXAMPLES, max_length=20).train()
    start = expected.lm_head.weight.detach().clone()
    exact = stepped(expected, next_token_loss(expected)).lm_head.weight
    assert (model.lm_head.weight - exact).norm() < 0.03 * (exact - start).norm()
    assert "own loss" not in caplog.text


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(("name", "setting"), [("roberta", "is_decoder"), ("llama", "is_causal")])
def test_a_new_model_that_is_not_causal_is_refused_with_the_cure(name, setting, bf16, arguments):
    model = decoder(name, noise=0, **{setting: False})
    trainer = CausalLMTrainer(model, arguments(max_steps=1, bf16=bf16), train_dataset=EXAMPLES, max_length=20)
    with pytest.raises(InputError, match=f"is not causal.*{setting}=True"):
        trainer.train()


def test_a_leak_is_found_where_no_gradient_reaches_the_embeddings(arguments):
    model = decoder("llama", is_causal=False)
    model.model.norm.register_forward_hook(lambda module, args, output: output.detach())
    with pytest.raises(InputError, match="is not causal"):
        CausalLMTrainer(model, arguments(), max_length=20).evaluate(EXAMPLES)


def test_a_model_that_needs_another_input_trains_if_the_collator_gives_it(arguments):
    model, expected = decoder("llama"), decoder("llama")
    forward = model.forward
    model.forward = lambda language, **inputs: forward(**inputs)
    trainer, batch = CausalLMTrainer(model, arguments()), padded([[3, 4, 5, 0]])
    with pytest.raises(InputError, match=r"cannot run on a batch of token ids.*language"):
        trainer.compute_loss(model, batch)
    loss = trainer.compute_loss(model, batch | {"language": torch.tensor([1])})
    torch.testing.assert_close(loss, separate_loss(expected, [{"input_ids": [3, 4, 5]}]))


@pytest.mark.parametrize("name", ["mixtral", "gpt-oss"])
def test_a_router_loss_is_the_same_however_two_documents_are_padded(name, arguments):
    examples = [{"input_ids": [3, 4, 5, 6]}, {"input_ids": [7, 8, 9]}]
    batches = [
        PackingCollator(7)(examples),
        PackingCollator(12)(examples),
        PackingCollator(6)(examples),
        padded([[0, 0, 3, 4, 5, 6], [0, 7, 8, 0, 9, 0], [0] * 6]),
        padded([[0, 3, 4, 5, 6, 7, 8, 9]], [[0, 0, 1, 2, 3, 0, 1, 2]]),
    ]
    expected = decoder(name, **ROUTER_LOSS)
    stepped(expected, expected(**padded([[3, 4, 5, 6], [7, 8, 9, 0]])).loss)
    for batch in batches:
        model = decoder(name, **ROUTER_LOSS)
        assert_same_weights(stepped(model, CausalLMTrainer(model, arguments()).compute_loss(model, batch)), expected)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "jamba", "bart"])
def test_a_batch_of_nothing_but_padding_has_a_gradient_of_zero(name, arguments):
    model = tiny_model(name, **ROUTER_LOSS)
    loss = CausalLMTrainer(model, arguments()).compute_loss(model, padded([[0, 0, 0]], [[0, 1, 2]]))
    assert_same_weights(stepped(model, loss), tiny_model(name, **ROUTER_LOSS), atol=0)


def test_a_subclass_that_calls_the_model_again_has_its_mask_heeded(arguments):
    class TwoPasses(CausalLMTrainer):
        def compute_loss(self, model, inputs, **options):
            loss = super().compute_loss(model, inputs, **options)
            seen.append(model(**second).logits)
            return loss

    model, second, seen = decoder("bloom"), padded([[0, 0, 3, 4]]), []
    TwoPasses(model, arguments(max_steps=1, learning_rate=0), train_dataset=EXAMPLES, max_length=20).train()
    torch.testing.assert_close(seen, [model(**second).logits])


def test_a_penalty_that_covers_the_padding_is_found_and_gets_none(arguments, caplog):
    def own_loss(logits, labels):
        return unshifted(logits[:, :-1], labels[:, 1:]) + logits.square().mean()

    model = with_loss(decoder("llama"), own_loss)
    trainer, examples = CausalLMTrainer(model, arguments()), [{"input_ids": [3, 4, 5]}, {"input_ids": [6, 7, 8, 9]}]
    for batch in (PackingCollator(12)(examples), padded([[3, 4, 5, 0, 0], [0, 6, 7, 8, 9]])):
        torch.testing.assert_close(trainer.compute_loss(model, batch), separate_loss(model, examples))
    assert "Padding would change" in caplog.text


@pytest.mark.parametrize("name", ["gpt2", "bloom"])
def test_logits_stay_at_their_tokens_when_the_padding_is_on_the_left(name, arguments):
    model = decoder(name)
    _, outputs = CausalLMTrainer(model, arguments()).compute_loss(model, padded([[0, 0, 3, 4, 5]]), return_outputs=True)
    torch.testing.assert_close(outputs.logits, F.pad(model(torch.tensor([[3, 4, 5]])).logits, (0, 0, 2, 0)))


def test_a_gap_that_the_positions_count_stays(arguments):
    model, batch = decoder("gpt2"), padded([[3, 4, 0, 5, 6]], [[0, 1, 2, 3, 4]])
    _, outputs = CausalLMTrainer(model, arguments()).compute_loss(model, batch, return_outputs=True)
    torch.testing.assert_close(outputs.logits, model(**batch).logits)
