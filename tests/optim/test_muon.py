import copy
import math

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, BertConfig, BertForMaskedLM, TrainingArguments

from hf_pretrain import CausalLMTrainer, InputError, MuonConfig
from hf_pretrain.distributed.processes import ProcessGroup
from hf_pretrain.optim import muon as module
from hf_pretrain.optim import zero_output_projections
from hf_pretrain.optim.matrices import muon_blocks
from hf_pretrain.optim.muon import Muon, orthogonalize
from tests.launch import launch, launched_arguments
from tests.trainers.cells.berts import bert, trainer_for
from tests.trainers.decoders import GROUPED, LLAMA, VOCAB, assert_same_weights, decoder, documents, separate_loss
from tests.trainers.rl.plain import policy, ppo_trainer

DATA = documents([16] * 12)


def train(model, folder, resume=None, muon=True, **changes):
    settings = {"max_steps": 4, "learning_rate": 0.01, "weight_decay": 0.1, "per_device_train_batch_size": 4}
    args = launched_arguments(folder, **settings | {"save_strategy": "no"} | changes)
    trainer = CausalLMTrainer(model, args, train_dataset=DATA, max_length=16, muon=muon)
    trainer.train(resume)
    return trainer


def shapes(model):
    """For each weight of the first block that gets Muon, (count, outputs, inputs) of each of its blocks."""
    blocks = muon_blocks(model)
    return {
        name.partition(".0.")[2].removesuffix(".weight"): [tuple(b.view(w).flatten(1, 2).shape) for b in blocks[w]]
        for name, w in model.named_parameters()
        if w in blocks and ".0." in name
    }


def stock(model_type, **settings):
    config = AutoConfig.for_model(
        model_type, vocab_size=VOCAB, pad_token_id=0, bos_token_id=1, eos_token_id=2, **settings
    )
    return AutoModelForCausalLM.from_config(config)


def plain_direction(matrix):
    """The iteration as it acts on the singular values, in float64."""
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


def test_steps_equal_the_plain_update_and_adamw(tmp_path):
    model = decoder("llama")
    expected = copy.deepcopy(model)
    scales = {"embedding_rate_scale": 2, "output_rate_scale": 0.5, "norm_rate_scale": 0.1}
    config = MuonConfig(initial_momentum=0.5, momentum=0.9, momentum_warmup_steps=2, **scales)
    train(model, tmp_path, muon=config, lr_scheduler_type="constant", max_grad_norm=0, per_device_train_batch_size=12)

    weights = dict(expected.named_parameters())
    momenta = {name: torch.zeros_like(weight) for name, weight in weights.items() if "_proj" in name}
    others = [
        {"params": [weights["model.embed_tokens.weight"]], "lr": 0.02},
        {"params": [weights["lm_head.weight"]], "lr": 0.005},
        {"params": [weight for name, weight in weights.items() if "norm" in name], "weight_decay": 0, "lr": 0.001},
    ]
    adamw = torch.optim.AdamW(others, lr=0.01, weight_decay=0.1)
    for mu in 0.5, 0.7, 0.9, 0.9:
        expected.zero_grad()
        separate_loss(expected, DATA).backward()
        adamw.step()
        for name, momentum in momenta.items():
            weight = weights[name]
            momentum.mul_(mu).add_((1 - mu) * weight.grad)
            direction = plain_direction(mu * momentum + (1 - mu) * weight.grad)
            weight.data.mul_(1 - 0.01 * 0.1).sub_(0.01 * 0.2 * math.sqrt(max(weight.shape)) * direction)
    assert_same_weights(model, expected, atol=1e-5)


def test_a_zero_gradient_moves_nothing():
    assert not orthogonalize(torch.zeros(2, 3, 5)).any()


def test_which_weights_get_muon():
    square, up, down = [(1, 16, 16)], [(1, 24, 16)], [(1, 16, 24)]
    assert shapes(decoder("gpt2")) == {
        **{"attn.c_attn": square * 3, "attn.c_proj": square},
        **{"mlp.c_fc": [(1, 64, 16)], "mlp.c_proj": [(1, 16, 64)]},
    }
    assert shapes(stock("phi3", **GROUPED)) == {
        **{"self_attn.qkv_proj": [*square, (1, 8, 16), (1, 8, 16)], "self_attn.o_proj": square},
        **{"mlp.gate_up_proj": up * 2, "mlp.down_proj": down},
    }
    for name in "mixtral", "gpt-oss", "llama4":
        found = shapes(decoder(name, num_local_experts=4))
        assert [blocks for key, blocks in found.items() if ".experts." in key] == [[(4, 24, 16)] * 2, [(4, 16, 24)]]
        assert not [key for key in found if key.endswith(("gate", "router"))]
    rwkv = decoder("rwkv-options")
    chosen = [name for name, weight in rwkv.named_parameters() if weight in muon_blocks(rwkv)]
    assert len(chosen) == 13 and {name.split(".")[-2] for name in chosen} == {"key", "value", "receptance", "output"}
    bert = BertForMaskedLM(BertConfig(vocab_size=VOCAB, **LLAMA))
    assert len(muon_blocks(bert)) == 12 and all(len(blocks) == 1 for blocks in muon_blocks(bert).values())


def test_interleaved_blocks_are_the_layers_own_queries_and_gates():
    neox = stock("gpt_neox", **LLAMA)
    weight = neox.gpt_neox.layers[0].attention.query_key_value.weight
    for block, own in zip(muon_blocks(neox)[weight], weight.view(4, 12, 16).chunk(3, dim=1), strict=True):
        assert torch.equal(block.view(weight)[0], own)
    oss = decoder("gpt-oss")
    weight = oss.model.layers[0].mlp.experts.gate_up_proj
    assert torch.equal(muon_blocks(oss)[weight][0].view(weight).flatten(1, 2), weight[..., ::2].mT)


def test_a_fused_layer_steps_as_separate_ones(tmp_path):
    def as_llama(baichuan):
        state = {}
        for name, weight in baichuan.state_dict().items():
            parts = zip(("q_proj", "k_proj", "v_proj"), weight.chunk(3), strict=False) if "W_pack" in name else ()
            state |= {name.replace("W_pack", part): rows for part, rows in parts} or {name: weight}
        llama = decoder("llama", num_key_value_heads=4)
        llama.load_state_dict(state)
        return llama

    fused = decoder("baichuan-7b")
    separate = train(as_llama(fused), tmp_path).model
    assert_same_weights(as_llama(train(fused, tmp_path).model), separate, atol=1e-5)


def test_the_size_of_a_batch_changes_nothing(tmp_path, monkeypatch):
    together = train(decoder("mixtral"), tmp_path).model
    monkeypatch.setattr(module, "BATCH_ELEMENTS", 1)
    assert_same_weights(train(decoder("mixtral"), tmp_path).model, together, atol=1e-5)


def test_lora_gets_adamw_and_a_notice(caplog):
    model = get_peft_model(decoder("llama"), LoraConfig(target_modules=["q_proj"]))
    args = TrainingArguments(use_cpu=True)
    optimizer = Muon(model, args, MuonConfig(), (), ProcessGroup(args.device))
    assert [group["muon"] for group in optimizer.param_groups] == [False]
    assert "all get AdamW" in caplog.text


@pytest.mark.parametrize("name", ["rwkv", "mixtral"])
def test_resumed_equals_unbroken(name, tmp_path):
    unbroken = train(decoder(name), tmp_path, save_strategy="steps", save_steps=2).model
    checkpoint = tmp_path / "checkpoint-2"
    assert_same_weights(train(decoder(name), tmp_path, checkpoint).model, unbroken, atol=0)
    with pytest.raises(InputError, match="muon was True, now False"):
        train(decoder(name), tmp_path, checkpoint, muon=False)
    with pytest.raises(InputError, match=r"momentum was 0\.95, now 0\.9\)"):
        train(decoder(name), tmp_path, checkpoint, muon=MuonConfig(momentum=0.9))


@pytest.mark.parametrize("kind", ["cells", "ppo"])
def test_the_other_trainers_take_it_and_resume(kind, arguments, tmp_path):
    def build():
        args = arguments(optim="adamw_torch", learning_rate=0.01, max_steps=4, save_strategy="steps", save_steps=2)
        if kind == "ppo":
            return ppo_trainer(policy(), args, trainer={"muon": True})
        return trainer_for(bert(), args, muon=True)

    unbroken, resumed = build(), build()
    unbroken.train()
    resumed.train(str(tmp_path / "run/checkpoint-2"))
    assert_same_weights(resumed.model, unbroken.model, atol=0)
    state = resumed.optimizer.state
    with_muon = [name for name, weight in resumed.model.named_parameters() if "momentum_buffer" in state[weight]]
    assert len(with_muon) == {"cells": 12, "ppo": 14}[kind] and all(".layer" in name for name in with_muon)


def test_a_new_rate_applies_on_resuming(tmp_path):
    train(decoder("llama"), tmp_path, max_steps=2, save_strategy="steps", save_steps=2)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    assert_same_weights(train(decoder("llama"), tmp_path, True, learning_rate=0.0).model, saved, atol=0)


def test_mistakes(arguments):
    model = decoder("llama")
    with pytest.raises(InputError, match="True or a MuonConfig"):
        CausalLMTrainer(model, arguments(), muon="yes")
    with pytest.raises(InputError, match="Give one of them"):
        CausalLMTrainer(model, arguments(), muon=True, optimizers=(torch.optim.SGD(model.parameters()), None))
    with pytest.raises(InputError, match="momentum must be"):
        MuonConfig(momentum=1)


def on_several_processes(folder):
    counts = []
    module.orthogonalize = lambda matrices, steps: counts.append(len(matrices)) or orthogonalize(matrices, steps)
    weights = train(decoder("llama", num_hidden_layers=1), folder, per_device_train_batch_size=2).model.state_dict()

    return weights, sum(counts)


def test_two_processes_equal_one_and_share_the_work(tmp_path):
    expected = train(decoder("llama", num_hidden_layers=1), tmp_path).model.state_dict()
    (first, first_count), (second, second_count) = launch(on_several_processes, tmp_path)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first, expected, atol=1e-5, rtol=0)
    assert (first_count, second_count) == (4 * 4, 4 * 3)  # Seven matrices a step.


def refusals_under_zero(folder):
    class OwnOptimizer(CausalLMTrainer):
        def create_optimizer(self):
            self.optimizer = torch.optim.Adafactor(self.model.parameters())
            return self.optimizer

    def refuse(deepspeed="zero2", kind=CausalLMTrainer, **keywords):
        with pytest.raises(InputError, match="needs whole matrices"):
            args = launched_arguments(folder, deepspeed=deepspeed, max_steps=1)
            kind(decoder("llama"), args, train_dataset=DATA, max_length=16, **keywords).train()

    refuse(muon=True)
    refuse(optimizer_cls_and_kwargs=(torch.optim.Muon, {}))
    own = {"zero_optimization": {"stage": 2}, "optimizer": {"type": "Muon"}}
    refuse(own)
    with pytest.raises(InputError, match="needs whole matrices"):  # Without a recipe's checks.
        CausalLMTrainer(decoder("llama"), TrainingArguments(folder, use_cpu=True, deepspeed=own))
    refuse(kind=OwnOptimizer)


def test_zero_refuses_it_by_every_route(tmp_path):
    launch(refusals_under_zero, tmp_path, processes=1)


def test_the_card_has_the_optimizer_that_ran(tmp_path):
    train(decoder("llama"), tmp_path, max_steps=1).create_model_card()
    assert "Muon" in (tmp_path / "README.md").read_text()
    model = decoder("llama")
    optimizers = torch.optim.SGD(model.parameters(), lr=0.0321), None
    args = launched_arguments(tmp_path, max_steps=1, save_strategy="no")
    trainer = CausalLMTrainer(model, args, train_dataset=DATA, max_length=16, optimizers=optimizers)
    trainer.train()
    trainer.create_model_card()
    card = (tmp_path / "README.md").read_text()
    assert "SGD" in card and "0.0321" in card and "adam" not in card.lower()


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_zeroed_projections_make_each_block_the_identity(name):
    model = decoder(name, noise=0)
    assert len(zero_output_projections(model)) == 4
    states = model.eval()(torch.arange(5)[None], output_hidden_states=True).hidden_states
    assert torch.equal(states[0], states[1])
    assert zero_output_projections(decoder("gemma2")) == []
