"""The trainer's weights and logs against PPO written out plainly."""

import pytest
import torch
from peft import LoraConfig

from tests.ops.onednn import force_onednn
from tests.trainers.decoders import DECODERS, MORE_DECODERS, assert_same_weights, logged
from tests.trainers.rl.plain import EOS, PlainPPO, Recorded, count_a, policy, ppo_trainer

TWO_ROUNDS = {"max_steps": 4, "per_device_train_batch_size": 4}
NO_PADDING = ("stock-rwkv", "roberta", "bart")


def assert_equals_plain(model, args, reward=count_a, trainer=None, **settings):
    reward = Recorded(reward)
    ppo = ppo_trainer(model, args, reward, trainer=trainer, gamma=0.9, lam=0.8, vf_coef=0.7, **settings)
    plain = PlainPPO(ppo.model, ppo.ppo_config, args.learning_rate)
    ppo.train()
    samples = [sample for call in reward.calls for sample in call]
    for start in range(0, len(samples), ppo.ppo_config.num_rollouts):
        plain.train_round(samples[start : start + ppo.ppo_config.num_rollouts])

    assert logged(ppo, "ratio")[0] == pytest.approx(1, abs=1e-5)
    assert logged(ppo, "kl")[0] == pytest.approx(0, abs=1e-8)
    assert logged(ppo, "kl")[-1] > 1e-7
    assert max(logged(ppo, "logprob_gap_max")) < 1e-4
    for name in plain.logs[0]:
        assert logged(ppo, name) == pytest.approx([entry[name] for entry in plain.logs], abs=1e-4), name
    assert_same_weights(ppo.model, plain.model, atol=5e-5)
    return ppo, samples


@pytest.mark.parametrize(
    ("name", "unfrozen"),
    [
        *((name, 1) for name in DECODERS | MORE_DECODERS if name != "rwkv-l2-wrap"),
        *((name, -1) for name in (*DECODERS, *NO_PADDING)),  # test_passes.py has every model's full gradient.
    ],
)
def test_any_causal_lm_trains_as_in_plain_ppo(name, unfrozen, arguments, caplog):
    # RoBERTa gives its pad token no position, so that must be one which is never sampled.
    model = policy(name, vocab_size=11, pad_token_id=10) if name == "roberta" else policy(name)
    assert_equals_plain(model, arguments(**TWO_ROUNDS, learning_rate=0.03), num_layers_unfrozen=unfrozen)
    assert ("only prompts of one length" in caplog.text) == (name in NO_PADDING)
    assert ("in every pass" in caplog.text) == (name == "rwkv7" and unfrozen == 1)  # All read the first layer's values.
    assert ("keeps no cache" in caplog.text) == (name == "stock-rwkv")  # Its cache mixes up the rows of a batch.


@pytest.mark.parametrize(("name", "checkpointing"), [("gpt2", False), ("gpt2", True), ("baichuan2-7b", False)])
def test_faster_cpu_products_change_nothing(name, checkpointing, arguments, monkeypatch):
    monkeypatch.setattr("hf_pretrain.fastpaths.patching._MIN_WIDTH", 1)
    products = force_onednn(monkeypatch)
    assert_equals_plain(policy(name), arguments(**TWO_ROUNDS, activation_checkpointing=checkpointing))
    assert products.called


def test_both_clips_act_as_in_plain_ppo(arguments):
    ppo, _ = assert_equals_plain(policy(), arguments(**TWO_ROUNDS), cliprange=0.05, cliprange_value=0.01)
    assert max(logged(ppo, "clip_fraction")) > 0.1 < max(logged(ppo, "value_clip_fraction"))


def test_accumulation_and_chunks_change_nothing(arguments):
    args = arguments(max_steps=4, per_device_train_batch_size=2, gradient_accumulation_steps=3)
    parts, _ = assert_equals_plain(policy(), args, num_rollouts=6, chunk_size=4)
    whole, _ = assert_equals_plain(policy(), arguments(max_steps=4, per_device_train_batch_size=6), num_rollouts=6)
    assert_same_weights(parts.model, whole.model, atol=2e-5)


def test_rewards_for_each_token(arguments):
    def reward(outputs):
        return [[float(letter == "a") for letter in output] for output in outputs]

    assert_equals_plain(policy(), arguments(**TWO_ROUNDS), reward)


@pytest.mark.parametrize("min_new_tokens", [0, 3, 6])
def test_inherited_sampling_settings_and_dropout_are_off(min_new_tokens, arguments):
    model = policy("gpt2", resid_pdrop=0.5, attn_pdrop=0.5)
    model.generation_config.update(do_sample=True, top_k=5, repetition_penalty=3.0)
    adapter = LoraConfig(r=2, lora_dropout=0.5, target_modules=["c_attn"], fan_in_fan_out=True)
    sampling = {"temperature": 0.7, "min_new_tokens": min_new_tokens}
    _, samples = assert_equals_plain(
        model, arguments(**TWO_ROUNDS), trainer={"peft_config": adapter}, gen_kwargs=sampling
    )
    assert all(EOS not in response[:min_new_tokens] for _, response, _ in samples)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_recomputes_layers_without_dropout(reentrant, arguments):
    model, passes = policy("gpt2", resid_pdrop=0.5), []
    model.transformer.h[1].mlp.register_forward_pre_hook(lambda *_: passes.append(torch._C._current_graph_task_id()))
    options = {"use_reentrant": reentrant}
    args = arguments(**TWO_ROUNDS, activation_checkpointing=True, activation_checkpointing_kwargs=options)
    assert_equals_plain(model, args, num_layers_unfrozen=1)
    assert sum(task >= 0 for task in passes) == 4  # Once within each backward pass.


@pytest.mark.parametrize(
    ("name", "unfrozen", "trained"),
    [
        ("gpt2", 1, {"transformer.h.1", "transformer.ln_f"}),
        ("gpt2", 0, {"transformer.ln_f"}),
        ("gpt2", 2, {"transformer.h", "transformer.ln_f"}),
        ("bloom", 1, {"transformer.h.1", "transformer.ln_f"}),
        ("rwkv", 1, {"rwkv.blocks.1", "rwkv.ln_out", "head"}),
        ("baichuan2-7b", 1, {"model.layers.1", "model.norm", "lm_head"}),
    ],
)
def test_everything_beneath_the_unfrozen_layers_stays(name, unfrozen, trained, arguments):
    ppo, _ = assert_equals_plain(policy(name), arguments(**TWO_ROUNDS), num_layers_unfrozen=unfrozen)
    for key, before in policy(name).named_parameters():
        assert torch.equal(ppo.model.get_parameter(key), before) != key.startswith(tuple(trained)), key


def test_no_work_is_done_twice(arguments):
    model, reward = policy(), Recorded()
    ppo = ppo_trainer(model, arguments(max_steps=4, per_device_train_batch_size=4), reward, num_layers_unfrozen=1)
    ppo.evaluate(["a"])  # The first sampling tries the model out.
    reward.calls.clear()
    trunk_passes, logit_rows = [], []
    model.model.layers[0].mlp.register_forward_hook(lambda *_: trunk_passes.append(1))
    model.lm_head.register_forward_hook(lambda _, __, logits: logit_rows.append(logits.shape[:-1]))
    ppo.train()

    lengths = [[len(response) for _, response, _ in call] for call in reward.calls]
    assert len(trunk_passes) == sum(map(max, lengths))
    assert [rows[0] for rows in logit_rows if len(rows) == 1] == [sum(each) for each in lengths for _ in range(2)]
    assert all(rows[1] == 1 for rows in logit_rows if len(rows) == 2)


def test_layers_that_hand_on_more_than_hidden_states_are_run_again(arguments, caplog):
    model = policy()
    model.model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"notes": {}}), with_kwargs=True)

    class Noting(type(model.model.layers[0])):
        def forward(self, hidden, notes, **kwargs):
            return super().forward(hidden + notes.setdefault("first", hidden), **kwargs)

    for layer in model.model.layers:
        layer.__class__ = Noting
    assert_equals_plain(model, arguments(**TWO_ROUNDS), num_layers_unfrozen=1)
    assert "run in every pass" in caplog.text


def test_a_model_with_no_cache_and_no_logits_to_keep(arguments, caplog):
    model = policy()

    class Older(type(model)):
        def forward(self, input_ids, attention_mask, use_cache, return_dict=True):
            return super().forward(input_ids, attention_mask, use_cache=False)

    model.__class__ = Older
    assert_equals_plain(model, arguments(**TWO_ROUNDS), num_layers_unfrozen=1)
    assert "keeps no cache" in caplog.text
