"""The probe is not fooled, and neither it nor the fast paths leave anything in the model."""

import pytest
import torch
from transformers import TrainerCallback

from hf_pretrain import CausalLMTrainer, PackingCollator
from tests.trainers.decoders import decoder, documents, separate_loss

EXAMPLES = documents([9, 5, 2])
BATCH = PackingCollator(16)(EXAMPLES)


def trainer_for(model, args):
    return CausalLMTrainer(model=model, args=args, train_dataset=EXAMPLES, eval_dataset=EXAMPLES, max_length=16)


def structure(model):
    attributes = [(set(vars(module)), len(module._forward_hooks)) for module in model.modules()]
    return attributes, dict(vars(model.config)), model.loss_function


@pytest.mark.parametrize(
    ("name", "notice"), [("stock-rwkv", "separate padded"), ("rwkv-options", "changes its logits")]
)
def test_zero_weights_hide_nothing(name, notice, arguments, caplog):
    model = decoder(name, noise=0)
    if name == "rwkv-options":  # A term that the fused loss cannot follow, and that is 0 until head_q has trained.
        model.add_sparse_logits = lambda logits, term: logits + 2 * term.dense(logits.shape[-1])
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith(("output.weight", "value.weight", "head_q.weight")):
                parameter.zero_()
    trainer_for(model, arguments()).evaluate()
    assert notice in caplog.text


def test_a_leak_below_rounding_is_found(arguments, caplog):
    model = decoder("llama")
    model.model.norm.register_forward_hook(lambda module, args, output: output + 1e-9 * output.cumsum(1))
    trainer_for(model, arguments()).evaluate()
    assert "separate padded" in caplog.text


def own_loss_function(model):
    usual = model.loss_function
    model.loss_function = lambda logits, **options: usual(logits / 2, **options)


def second_loss(model):
    def add_penalty(module, args, outputs):
        if outputs.loss is not None:
            outputs.loss = outputs.loss + 1e-9 * outputs.logits.square().mean()

    model.register_forward_hook(add_penalty)


def distant_cap(model):
    model.lm_head.register_forward_hook(lambda module, args, logits: logits.clamp(max=1000))


def scale_in_training(model):
    model.lm_head.register_forward_hook(lambda module, args, logits: logits * (2 if model.training else 1))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (own_loss_function, "not the mean cross-entropy"),
        (second_loss, "a second loss"),
        (distant_cap, "changes its logits"),
        (scale_in_training, "changes its logits"),
    ],
)
def test_a_changed_loss_is_not_fused(change, reason, arguments, caplog):
    model = decoder("llama")
    change(model)
    loss = trainer_for(model, arguments()).compute_loss(model, BATCH)
    torch.testing.assert_close(loss, separate_loss(model, EXAMPLES))
    assert reason in caplog.text


@pytest.mark.parametrize("name", ["llama", "baichuan2-13b", "rwkv", "mamba"])
def test_probing_changes_no_state(name, arguments):
    model = decoder(name, noise=0)
    trainer = trainer_for(model, arguments())
    model.get_input_embeddings().eval()

    def state():
        modes, storage = [module.training for module in model.modules()], [p.data_ptr() for p in model.parameters()]
        weights = [parameter.tolist() for parameter in model.parameters()]
        return structure(model), modes, storage, weights, torch.get_rng_state().tolist()

    before = state()
    with torch.inference_mode():
        trainer.compute_loss(model, BATCH)
    assert state() == before
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("name", ["llama", "baichuan2-13b", "rwkv"])
def test_callbacks_and_checkpoints_see_the_model_as_it_was(name, arguments):
    class Generate(TrainerCallback):
        def on_step_end(self, *args, model, **kwargs):
            seen.append(structure(model))
            model.generate(torch.tensor([[1, 2]]), max_new_tokens=2)

    model, seen = decoder(name), []
    trainer = trainer_for(model, arguments(max_steps=2, eval_strategy="steps", eval_steps=1))
    trainer.add_callback(Generate())
    trainer.train()
    assert seen == [structure(model)] * 2
    assert model.config._attn_implementation == decoder(name).config._attn_implementation
    assert vars(model.get_output_embeddings()).keys() == vars(decoder(name).get_output_embeddings()).keys()
    assert model.loss_function is decoder(name).loss_function


def test_an_exception_leaves_the_model_as_it_was(arguments):
    def fail(module, args):
        if args[0].shape[1] == 16:
            raise KeyboardInterrupt

    model = decoder("llama")
    model.model.norm.register_forward_pre_hook(fail)
    trainer = trainer_for(model, arguments())
    before = structure(model)
    with pytest.raises(KeyboardInterrupt):
        trainer.training_step(model, BATCH)
    assert structure(model) == before
