"""The training and reference passes against one plain forward pass for each rollout."""

import copy
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

from hf_pretrain import InputError
from hf_pretrain.fastpaths.probe import Probe
from hf_pretrain.trainers.rl import layouts, output_layer
from hf_pretrain.trainers.rl.distribution import Distribution
from hf_pretrain.trainers.rl.policy import Policy
from hf_pretrain.trainers.rl.rollouts import ResponseDecoder, Rollout, RolloutBatch
from tests.trainers.decoders import DECODERS, MORE_DECODERS, decoder
from tests.trainers.rl.plain import TOKENIZER

DISTRIBUTION = Distribution(24, min_new_tokens=1, temperature=0.7, end_tokens=(1,), vocab_size=48)
PROMPTS = [[5, 9, 4, 8, 7, 3, 2], [6], [5, 9, 4]]
GROUPS = [(0, 3), (0, 1), (1, 4), (0, 24), (2, 2), (1, 1), (0, 5)]  # Each rollout's prompt, and its response's length.
UNSHARED = {"bart", "bloom", "gemma2", "gpt-oss", "hybrid", "mamba", "roberta", "stablelm", "stock-rwkv"}


def rollouts_for(groups=GROUPS):
    generator = torch.Generator().manual_seed(0)
    responses = [torch.randint(2, 48, (length,), generator=generator) for _, length in groups]
    return [
        Rollout(torch.cat([torch.tensor(PROMPTS[prompt]), response]), None, *torch.zeros(2, len(response)))
        for (prompt, _), response in zip(groups, responses, strict=True)
    ]


def probed(model, **options):
    policy = Policy(model, **options)
    probe = Probe(model, policy.base, policy.base.device, policy.dtype)
    with probe.conditions():
        policy.probe_passes(probe, prompts_repeat=True)
    return policy


def plain_logprobs(model, rollouts):
    parts = []
    for rollout in rollouts:
        logits = model.eval()(input_ids=rollout.tokens[None, :-1], use_cache=False).logits[0, -rollout.length :]
        parts.append(DISTRIBUTION.plain_logprobs(logits, rollout.tokens[-rollout.length :], torch.arange(len(logits))))
    return torch.cat(parts)


def with_gradient(model, logprobs):
    """The log-probabilities, and the gradient of a sum with unequal weights."""
    (logprobs * torch.arange(len(logprobs), device=logprobs.device).cos()).sum().backward()
    gradients = [weight.grad.to_dense().flatten() for weight in model.parameters() if weight.grad is not None]
    model.zero_grad()
    return logprobs.detach().cpu(), torch.cat(gradients).cpu()


def assert_equals_plain(policy, rollouts=None):
    """Returns how many tokens the policy's pass has embedded."""
    rollouts, model, embedded = rollouts or rollouts_for(), policy.model, []
    batch = RolloutBatch.of(rollouts, torch.device("cpu"))
    expected = with_gradient(model, plain_logprobs(model, rollouts))
    with policy.base.get_input_embeddings().register_forward_pre_hook(lambda _, ids: embedded.append(ids[0].numel())):
        logprobs, _ = policy.logprobs_and_values(model, batch, DISTRIBUTION)
    for actual, plain in zip(with_gradient(model, logprobs), expected, strict=True):
        assert (actual - plain).norm() < 1e-5 * plain.norm()
    with torch.no_grad():
        torch.testing.assert_close(policy.reference_logprobs(model, batch, DISTRIBUTION), expected[0])
    return sum(embedded)


@pytest.mark.parametrize("name", DECODERS | MORE_DECODERS)
def test_a_prompt_runs_once_or_a_notice_says_why_not(name, caplog):
    tokens = assert_equals_plain(probed(decoder(name)))
    assert ("once for each of its completions" in caplog.text) == (name in UNSHARED)
    recurrent, one_row = 3 * 6 + 7 * 24, 6 + 2 + sum(length for _, length in GROUPS)
    assert tokens == (7 * 30 if name in UNSHARED else recurrent if name.startswith("rwkv") else one_row)


@pytest.mark.parametrize(
    ("name", "reentrant"), [("phimoe", False), ("phimoe", True), ("rwkv", False), ("rwkv", True), ("rwkv7", False)]
)
def test_checkpointed_layers_run_again_in_the_same_way(name, reentrant, caplog):
    model = decoder(name, **{"sliding_window": 6} if name == "phimoe" else {})  # Its window is only in its mask.
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert (assert_equals_plain(probed(model)) == 7 * 30) == (reentrant and name != "phimoe")
    assert ("use_reentrant=True" in caplog.text) == (reentrant and name != "phimoe")


@pytest.mark.parametrize("name", ["llama", "rwkv-options", "rwkv7"])
def test_prompts_and_responses_of_one_token(name):
    assert_equals_plain(probed(decoder(name)), rollouts_for([(1, 1), (1, 1)]))


@pytest.mark.parametrize("name", ["rwkv-options", "rwkv7"])
def test_recurrent_rows_of_other_lengths_have_calls_of_their_own(name, few_logits, monkeypatch):
    monkeypatch.setattr(layouts, "_SHORT", 4)
    assert assert_equals_plain(probed(decoder(name))) == (2 * 2 + 3 * 4) + (6 + 2 * 3 + 5 + 24)


def test_a_batch_past_the_models_limit_is_padded(caplog):
    assert assert_equals_plain(probed(decoder("llama4", attention_chunk_size=8))) == 7 * 30
    assert "past 8 tokens" in caplog.text


def test_a_model_that_counts_positions_itself_shares_nothing(caplog):
    model = decoder("llama", noise=0, initializer_range=1e-3)  # Positions then change its logits by very little.
    model.model.register_forward_pre_hook(lambda _, a, kwargs: (a, kwargs | {"position_ids": None}), with_kwargs=True)
    assert assert_equals_plain(probed(model)) == 7 * 30
    assert "ignores position_ids" in caplog.text


@pytest.fixture
def few_logits(monkeypatch):
    monkeypatch.setattr(output_layer, "LARGE_VOCABULARY", 1)
    monkeypatch.setattr(output_layer, "MOST_LOGITS", 100)
    monkeypatch.setattr(output_layer, "rows_per_chunk", lambda *_: 16)


@pytest.mark.parametrize("name", ["qwen2", "phi", "baichuan2-7b", "gemma2", "granite", "rwkv7"])
def test_many_logits_are_computed_in_chunks(name, few_logits):
    policy, widths = probed(decoder(name, **{"final_logit_softcapping": 2.0} if name == "gemma2" else {})), set()
    assert_equals_plain(policy)
    batch = RolloutBatch.of(rollouts_for(), torch.device("cpu"))
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: widths.add(saved.shape[-2:]), lambda _: None):
        policy.logprobs_and_values(policy.model, batch, DISTRIBUTION)
    assert (len(batch.targets), 50) not in widths


@pytest.mark.parametrize("name", ["qwen2", "phi", "gemma2"])
def test_fewer_logits_are_held_and_computed_once(name, few_logits, monkeypatch):
    monkeypatch.setattr(output_layer, "MOST_LOGITS", 2**20)
    policy = probed(decoder(name, **{"final_logit_softcapping": 2.0} if name == "gemma2" else {}))
    assert_equals_plain(policy)
    monkeypatch.setattr(output_layer, "matmul_into", matmuls := mock.Mock(wraps=output_layer.matmul_into))
    batch = RolloutBatch.of(rollouts_for(), torch.device("cpu"))
    policy.logprobs_and_values(policy.model, batch, DISTRIBUTION)[0].sum().backward()
    assert matmuls.call_count == 3


def test_the_probe_of_the_output_layer_says_nothing_of_a_loss(few_logits, monkeypatch):
    model, warnings = decoder("gpt2"), []
    monkeypatch.setattr("transformers.modeling_utils.logger.warning_once", warnings.append)
    assert_equals_plain(probed(model))
    assert not warnings


def test_an_adapted_output_layer_holds_its_logits_with_a_notice(few_logits, caplog):
    adapter = LoraConfig(r=2, target_modules=["lm_head", "q_proj"], init_lora_weights=False)
    assert_equals_plain(probed(get_peft_model(decoder("llama"), adapter)))
    assert "logits are held at once" in caplog.text


def test_chunks_in_bf16_keep_their_digits_under_a_large_offset(few_logits):
    model, rollouts = decoder("llama"), rollouts_for()
    model.lm_head.weight.data += 30
    expected = with_gradient(model, plain_logprobs(model, rollouts))
    with torch.autocast("cpu", torch.bfloat16):
        logprobs, _ = probed(model).logprobs_and_values(model, RolloutBatch.of(rollouts, model.device), DISTRIBUTION)
    for actual, plain in zip(with_gradient(model, logprobs), expected, strict=True):
        assert (actual - plain).norm() < 0.03 * plain.norm()


def test_without_a_kl_term_nothing_is_copied():
    adapted = get_peft_model(decoder("llama"), LoraConfig(r=2))
    for policy in (Policy(model, 1, needs_reference=False) for model in (decoder("llama"), adapted)):
        assert policy.reference is policy.adapter_reference is policy.value_head is None


def reference_after_training(policy):
    for weight in policy.model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    with torch.no_grad():
        batch = RolloutBatch.of(rollouts_for(), torch.device("cpu"))
        return policy.reference_logprobs(policy.model, batch, DISTRIBUTION)


@pytest.mark.parametrize(
    ("is_new", "settings"),
    [
        (True, {}),
        (True, {"init_lora_weights": "pissa"}),
        (True, {"bias": "all"}),
        (False, {"use_dora": True, "modules_to_save": ["lm_head"]}),
        (False, {"target_modules": ["embed_tokens", "q_proj"]}),
    ],
)
def test_the_reference_is_the_adapted_model_as_it_came(is_new, settings):
    adapter = LoraConfig(r=2, **{"init_lora_weights": is_new} | settings)
    model = get_peft_model(decoder("llama", attention_bias=True), adapter)
    before, names = copy.deepcopy(model), list(model.state_dict())
    policy = probed(model, adapter_is_new=is_new)
    torch.testing.assert_close(reference_after_training(policy), plain_logprobs(before, rollouts_for()))
    assert list(model.state_dict()) == names
    assert not torch.allclose(*(plain_logprobs(each, rollouts_for()) for each in (model, before)))


def test_a_frozen_adapter_is_refused_with_its_cure():
    model = decoder("llama")
    model.add_adapter(LoraConfig(r=2))
    with pytest.raises(InputError, match="is_trainable=True"):
        Policy(model.requires_grad_(False))


def test_a_resumed_run_keeps_the_reference_that_it_began_with(tmp_path, caplog):
    def adapted(is_new, r=2):
        model = get_peft_model(decoder("llama"), LoraConfig(r=r, init_lora_weights=is_new))
        return Policy(model, adapter_is_new=is_new)

    for began_new in False, True:
        first, resumed, path = adapted(began_new), adapted(not began_new), tmp_path / f"{began_new}.safetensors"
        first.adapter_reference.save(path)
        resumed.adapter_reference.load(path)
        assert path.exists() != began_new
        assert ("no copy of the adapter" in caplog.text) == began_new
        assert torch.equal(reference_after_training(resumed), reference_after_training(first))
    with pytest.raises(InputError, match="another model"):
        adapted(False, r=4).adapter_reference.load(tmp_path / "False.safetensors")


@pytest.mark.parametrize(
    ("stops", "text", "cut", "kept"),
    [(["cd", "b c"], "ab cd", "a", "ab c"), (["e"], "ab ", "ab ", "ab "), (["b "], "ab ", "a", "ab ")],
)
def test_a_stop_sequence_can_be_kept(stops, text, cut, kept):
    ids = TOKENIZER.encode("a"), TOKENIZER.encode(text)
    assert [ResponseDecoder(TOKENIZER, stops, keep_stop=keep).output(*ids) for keep in (False, True)] == [cut, kept]
