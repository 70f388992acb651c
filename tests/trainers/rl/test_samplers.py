"""The samplers against one full forward pass for each token, and drawing against a sort of the whole vocabulary."""

import copy
import math
from collections import Counter

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils import parameters_to_vector
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DogeConfig, DogeForCausalLM, GPTNeoConfig, GPTNeoForCausalLM

from hf_pretrain import InputError
from hf_pretrain.trainers.rl import drawing
from hf_pretrain.trainers.rl.samplers import (
    BuiltinSampler,
    Completion,
    ContinuousBatchingSampler,
    Distribution,
    Request,
    builtin,
    engine_weights,
    weights,
)
from tests.ops.onednn import HAS_ONEDNN
from tests.trainers.decoders import decoder, logged
from tests.trainers.rl.plain import EOS, Recorded, policy, ppo_trainer
from tests.trainers.rl.plain_grpo import grpo_trainer

PROMPTS = [[7, 8, 9, 10, 11, 12, 13, 14, 15], [20, 21], [30]]
REQUESTS = [Request(PROMPTS[index // 4], (1, index)) for index in range(10)]
DISTRIBUTION = Distribution(20, temperature=0.9, end_tokens=(1, 2, 3, 4, 5))


def sample(model, requests=REQUESTS, distribution=DISTRIBUTION, sampler=None):
    sampler = sampler or BuiltinSampler()
    sampler.load_weights(model)
    return sampler.sample(requests, distribution)


@torch.no_grad()
def plain_logprobs(model, prompt, ids, distribution):
    """(tokens, vocab), from one pass over the text alone."""
    logits = model(input_ids=torch.tensor([prompt + ids[:-1]]), use_cache=False).logits
    return (logits[0, -len(ids) :, : distribution.vocab_size] / distribution.temperature).log_softmax(1)


def drawn_by_sorting(logprobs, uniforms, top_k=0, top_p=1.0):
    """The released way to draw, with ties in the order of their ids."""
    weights, tokens = logprobs.exp(), torch.arange(logprobs.shape[1]).expand_as(logprobs)
    if top_k or top_p < 1:
        weights, tokens = (each[:, : top_k or None] for each in weights.sort(descending=True, stable=True))
        weights = weights.masked_fill(weights.cumsum(1) - weights > top_p * weights.sum(1, keepdim=True), 0)
    sums = weights.cumsum(1, dtype=torch.float64)
    return tokens.gather(1, torch.searchsorted(sums, uniforms[:, None] * sums[:, -1:], right=True))[:, 0]


def assert_sampled_plainly(model, completions, requests=REQUESTS, distribution=DISTRIBUTION):
    for request, (ids, logprobs) in zip(requests, completions, strict=True):
        expected = plain_logprobs(model, request.ids, ids, distribution)
        uniforms = torch.from_numpy(np.random.default_rng(request.seed).random(len(ids), np.float32))
        assert ids == drawn_by_sorting(expected, uniforms, distribution.top_k, distribution.top_p).tolist()
        assert logprobs == pytest.approx(expected[range(len(ids)), ids].tolist(), abs=1e-4)
        assert not set(ids[:-1]) & set(distribution.end_tokens)
        assert ids[-1] in distribution.end_tokens or len(ids) == distribution.max_new_tokens


def input_shapes(model):
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes


class Operators(TorchDispatchMode):
    """Counts the calls of each operator, and notes the shapes that are cast."""

    def __init__(self):
        super().__init__()
        self.calls, self.casts = Counter(), Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls[operator.overloadpacket.__name__] += 1
        if operator is torch.ops.aten._to_copy.default:
            self.casts[tuple(args[0].shape)] += 1
        return operator(*args, **(kwargs or {}))


PREALLOCATED = ["llama", "gpt2", "mistral", "gemma2", "gpt-oss", "baichuan2-13b"]
RECURRENT, GROWING = ["rwkv-options", "rwkv7", "mamba"], ["bloom", "hybrid", "llama4"]


@pytest.mark.parametrize("name", PREALLOCATED + RECURRENT + GROWING)
def test_a_group_is_prefilled_once_and_finished_rows_are_dropped(name, caplog):
    windows = {"sliding_window": 5} if name in ("gemma2", "gpt-oss") else {}
    model, sampler = decoder(name, **windows), BuiltinSampler()
    sample(model, REQUESTS[:1], Distribution(1), sampler)  # This tries the shortcuts.
    shapes = input_shapes(model)
    completions = sample(model, sampler=sampler)

    lengths = [len(completion.ids) for completion in completions]
    assert shapes[0] == (len(PROMPTS), len(PROMPTS[0]))
    assert len(shapes) == max(lengths) > 8
    for offset, (rows, tokens) in enumerate(shapes[1:], 1):
        assert tokens == 1
        assert rows < 1.34 * sum(length > offset for length in lengths)
    assert len({tuple(completion.ids) for completion in completions[:4]}) == 4
    assert_sampled_plainly(model, completions)
    assert ("no preallocated cache" in caplog.text) == (name in GROWING)


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "gpt2"])
def test_shared_prompt_keys_packed_weights_and_shorter_blocks_change_nothing(name, monkeypatch):
    monkeypatch.setattr(builtin, "_WORTH_SHARING", 1)
    monkeypatch.setattr(weights, "_MIN_PACKED_WEIGHT", 1)
    model, sampler = decoder(name), BuiltinSampler()
    if name == "llama":
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    sample(model, REQUESTS[:1], Distribution(1), sampler)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)  # No copy may outlast its round.
    with Operators() as seen:
        completions = sample(model, sampler=sampler)
    steps = max(len(completion.ids) for completion in completions) - 1
    assert seen.calls["_scaled_dot_product_flash_attention_for_cpu"] == 2 + 2 * 2 * steps
    assert seen.calls["roll"] == (0 if name == "gpt2" else 2 * steps)
    assert (seen.calls["_linear_pointwise"] >= (2 * 4 + 1) * steps) == HAS_ONEDNN
    assert_sampled_plainly(model, completions)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.skipif(not HAS_ONEDNN, reason="needs oneDNN")
def test_each_weight_is_packed_once(monkeypatch):
    monkeypatch.setattr(weights, "_MIN_PACKED_WEIGHT", 1)
    with Operators() as seen:
        sample(decoder("llama"), REQUESTS[:1], Distribution(16))
    assert seen.calls["_reorder_linear_weight"] == 2 * 4 + 1


def test_the_shortcuts_are_tried_once_for_each_precision():
    model, sampler, tried = decoder("llama"), BuiltinSampler(), []
    shapes = input_shapes(model)
    for is_low in (False, False, True):
        shapes.clear()
        with torch.autocast("cpu", torch.bfloat16, enabled=is_low):
            sample(model, REQUESTS[:1], Distribution(1), sampler)
        tried.append(len(shapes) > 1)
    assert tried == [True, False, True]


def test_a_window_that_is_longer_than_the_trial_is_kept():
    config = GPTNeoConfig(vocab_size=50, hidden_size=16, num_layers=1, num_heads=2, attention_types=[[["local"], 1]])
    config.window_size, config.initializer_range = 20, 0.3
    model = GPTNeoForCausalLM(config).eval()
    assert_sampled_plainly(model, sample(model, REQUESTS[:1], Distribution(20)), REQUESTS[:1], Distribution(20))


def test_a_model_that_keeps_only_its_best_keys_keeps_its_own_cache(caplog):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sample(DogeForCausalLM(DogeConfig(vocab_size=50, keep_window_size=16, **sizes)), REQUESTS[:1], Distribution(2))
    assert "no preallocated cache, which is slower: DogeForCausalLM keeps its best keys" in caplog.text


def test_memory_that_was_never_written_is_never_read(monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)  # With NaN.
    model = decoder("mistral")
    torch.use_deterministic_algorithms(True)
    try:
        unshared = sample(model)
        monkeypatch.setattr(builtin, "_WORTH_SHARING", 1)
        assert_sampled_plainly(model, unshared + sample(model), REQUESTS * 2)
    finally:
        torch.use_deterministic_algorithms(False)


def test_options_that_cannot_apply_give_a_notice(caplog):
    model = decoder("rwkv7")
    assert_sampled_plainly(model, sample(model, sampler=BuiltinSampler(compile=True, cuda_graphs=True)))
    assert "Sampling runs uncompiled: Rwkv7ForCausalLM samples without a preallocated cache" in caplog.text
    assert "no CUDA graphs: the model is not on a GPU" in caplog.text


def test_mistakes_are_refused():
    model = decoder("gpt2")
    context = model.config.n_positions
    assert len(sample(model, [Request([3] * (context - 2), 0)], Distribution(2))[0].ids) == 2
    for ids, distribution, message in [
        ([], Distribution(4), "no tokens"),
        ([3, 50], Distribution(4), "outside 0 to 49"),
        ([3] * (context - 2), Distribution(4), f"context is {context}"),
        ([3], Distribution(0), "max_new_tokens"),
        ([3], Distribution(4, temperature=-1), "temperature"),
        ([3], Distribution(4, top_k=-1), "top_k"),
        ([3], Distribution(4, top_p=90), "top_p"),
        ([3], Distribution(4, end_tokens=(None,)), "end_tokens"),
    ]:
        with pytest.raises(InputError, match=message):
            sample(model, [Request(ids, 0)], distribution)
    with pytest.raises(InputError, match="load_weights first"):
        BuiltinSampler().sample(REQUESTS, DISTRIBUTION)
    with pytest.raises(InputError, match="a back end"):
        BuiltinSampler(compile="indoctor")


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.9}, {"top_p": 0.3}, {"top_k": 40, "top_p": 0.8}])
def test_tokens_are_those_that_sorting_would_draw(settings, monkeypatch):
    generator, vocab = torch.Generator().manual_seed(0), 5000
    spreads = torch.tensor([0.01, 1, 3, 8]).repeat(25)[:, None]  # From a flat distribution to a sharp one.
    logits = torch.randn(100, vocab, generator=generator) * spreads
    logits[:, -300:] = -torch.inf
    logprobs, uniforms = logits.log_softmax(1), torch.rand(100, generator=generator)
    uniforms[:8] = torch.tensor([0, 1 - 2**-24]).repeat_interleave(4)
    expected, sizes, topk = drawn_by_sorting(logprobs, uniforms, **settings), [], torch.Tensor.topk
    monkeypatch.setattr(drawing, "_WIDE_WEIGHTS_AT_ONCE", 16 * vocab)
    monkeypatch.setattr(torch.Tensor, "sort", None)
    monkeypatch.setattr(torch.Tensor, "topk", lambda tensor, k: sizes.append(k) or topk(tensor, k))
    assert Distribution(1, **settings).draw(logprobs, uniforms).tolist() == expected.tolist()
    assert max(sizes, default=0) < vocab / 50


def test_a_wide_nucleus_is_cut_within_equal_weights():
    logprobs = torch.tensor([1.0] * 50 + [2.0] * 25 + [0.0] * 5).div(100).log().expand(610, -1)
    drawn = Distribution(1, top_p=0.605).draw(logprobs, (torch.arange(610) + 0.5) / 610)
    assert drawn.bincount(minlength=80).tolist() == [10] * 11 + [0] * 39 + [20] * 25 + [0] * 5


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.9}, {"top_k": 3}])
def test_scores_that_are_not_finite_draw_some_token(settings):
    drawn = Distribution(1, **settings).draw(torch.full((2, 5000), torch.nan), torch.tensor([0.0, 0.5]))
    assert all(0 <= token < 5000 for token in drawn.tolist())


def test_an_engines_completions_are_weighted_by_their_probability_ratio():
    ratios = torch.tensor([0.5, 1.5, 2.0, 2.0, 2.9, 1.0])
    engine = -torch.arange(1.0, 7.0)
    found = engine_weights(engine + ratios.log(), engine, torch.tensor([2, 2, 1, 1]))
    assert found.tolist() == pytest.approx([0.75, 0, 2.9, 1])


@pytest.fixture
def no_collecting(monkeypatch):
    """Continuous batching collects garbage after each call, which takes a second in a process full of tests."""
    monkeypatch.setattr("gc.collect", lambda: 0)


def test_continuous_batching_gives_the_models_log_probabilities(no_collecting):
    model, sampler = decoder("llama"), ContinuousBatchingSampler(page_size=8)
    for top_k in (0, 3):
        distribution = Distribution(8, temperature=0.9, top_k=top_k, end_tokens=(1, 2, 3, 4, 5), vocab_size=30)
        state = torch.get_rng_state()
        completions = sample(model, distribution=distribution, sampler=sampler)
        assert torch.equal(torch.get_rng_state(), state)
        assert len({tuple(completion.ids) for completion in completions[:4]}) > 1
        for request, (ids, logprobs) in zip(REQUESTS, completions, strict=True):
            expected = plain_logprobs(model, request.ids, ids, distribution)
            assert logprobs == pytest.approx(expected[range(len(ids)), ids].tolist(), abs=1e-4)
            assert (expected > torch.tensor(logprobs)[:, None] + 1e-4).sum(1).max() < (top_k or 30)
        model.lm_head.weight.data *= -1  # The next round must see this.
    assert model.config._attn_implementation == "sdpa"


def test_continuous_batching_refuses_what_it_cannot_do():
    with pytest.raises(InputError, match="attention back ends"):
        sample(decoder("rwkv7"), sampler=ContinuousBatchingSampler())
    with pytest.raises(InputError, match="no min_new_tokens"):
        sample(decoder("llama"), distribution=Distribution(4, 2), sampler=ContinuousBatchingSampler())
    with pytest.raises(InputError, match="num_block'"):
        ContinuousBatchingSampler(num_block=4)


class Engine:
    """An engine with a copy of the weights, as one in another process would have."""

    def __init__(self, change=lambda completions: completions):
        self.inner, self.change, self.loads = BuiltinSampler(), change, 0

    def load_weights(self, model):
        self.loads += 1
        self.inner.load_weights(copy.deepcopy(model))

    def sample(self, requests, distribution):
        return self.change(self.inner.sample(requests, distribution))


def test_ppo_trains_through_another_engine_as_through_its_own(arguments):
    trainers, engine = [], Engine()
    for sampler in (None, engine):
        args, rewards = arguments(max_steps=3, per_device_train_batch_size=4), Recorded()
        trainer = ppo_trainer(policy(), args, rewards, trainer={"sampler": sampler}, stop_sequences=["d"], chunk_size=2)
        trainer.train()
        trainers.append((trainer.model.state_dict(), rewards.calls))
    (own_weights, own_samples), (weights, samples) = trainers
    assert samples == own_samples
    torch.testing.assert_close(weights, own_weights, atol=1e-5, rtol=0)
    assert engine.loads == 2  # Once a round.


def test_grpo_weights_each_completion_by_how_the_engine_differs(arguments):
    def twice_as_likely(completions):
        return [Completion(ids, [logprobs[0] + math.log(2), *logprobs[1:]]) for ids, logprobs in completions]

    updates = []
    for sampler in (None, Engine(twice_as_likely)):
        model, args = policy(), arguments(max_steps=1, per_device_train_batch_size=8)
        before = parameters_to_vector(model.parameters())
        grpo_trainer(model, args, trainer={"sampler": sampler}).train()
        updates.append(parameters_to_vector(model.parameters()) - before)
    assert updates[0].abs().max() > 1e-3
    torch.testing.assert_close(2 * updates[1], updates[0], atol=1e-5, rtol=0)


def test_ppo_trains_with_continuous_batching(arguments, no_collecting):
    options = {"sampler": ContinuousBatchingSampler(), "peft_config": LoraConfig(r=2, target_modules=["q_proj"])}
    trainer = ppo_trainer(policy(), arguments(max_steps=3, per_device_train_batch_size=4), trainer=options)
    trainer.train()
    assert max(logged(trainer, "logprob_gap_max")) < 1e-4
    assert logged(trainer, "kl")[-1] > 0


def test_what_an_engine_returns_is_checked(arguments):
    class Faulty(BuiltinSampler):  # The trainer must not take a subclass for the built-in sampler.
        def sample(self, requests, distribution):
            return completions

    options = {"trainer": {"sampler": Faulty()}, "gen_kwargs": {"min_new_tokens": 1}}
    trainer = ppo_trainer(policy(), arguments(per_device_eval_batch_size=4), **options)
    for completions, message in [  # noqa: B007
        ([Completion([4], [-1.0])] * 3, "3 completions for 4 requests"),
        ([Completion([4, 5], [-1.0])] * 4, "1 log-probabilities for 2 tokens"),
        ([Completion([], [])] * 4, "0 tokens"),
        ([Completion([4] * 7, [-1.0] * 7)] * 4, "7 tokens"),
        ([Completion([99], [-1.0])] * 4, "the token 99"),
        ([Completion([EOS], [-1.0])] * 4, "min_new_tokens"),
    ]:
        with pytest.raises(InputError, match=f"Faulty returned.*{message}"):
            trainer.evaluate(["ab"] * 4)
