import copy
import math

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, DynamicCache

from benchmarks.comparisons.rwkv7_peer import PlainRwkv7
from hf_pretrain import Rwkv7Config
from hf_pretrain.formats import load_pretrained
from hf_pretrain.formats.rwkv7_pth import original_tensors
from hf_pretrain.formats.rwkv7_states import tune_states
from hf_pretrain.optim.matrices import muon_blocks
from tests.trainers.decoders import decoder


def random_model(**changes):
    return decoder("rwkv7", **{"num_hidden_layers": 3, "vocab_size": 19} | changes).double().eval()


@pytest.fixture(params=[False, True], ids=["from zero", "from tuned states"])
def model(request):
    return random_model(has_start_states=request.param)


def test_logits_and_gradients_are_those_of_the_plain_formulas(ids, gradients):
    model = random_model(l2_wrap=False)
    plain = PlainRwkv7(19, 3, 16, 8, [32] * 4).double()
    report = plain.load_state_dict(original_tensors(model.state_dict()), strict=False)
    assert report == ([f"blocks.0.att.v{index}" for index in range(3)], [])
    loss, expected = model(ids, labels=ids).loss, plain(ids, ids)["loss"]
    assert_close(loss, expected)
    expected.backward()
    used = {name: weight.grad for name, weight in plain.named_parameters() if weight.grad is not None}
    assert_close(original_tensors(gradients(model, loss)), used)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_new_model_has_the_original_initial_values(dtype):
    config = Rwkv7Config(vocab_size=64, hidden_size=16, num_hidden_layers=3, head_dim=8)
    weights = original_tensors(AutoModelForCausalLM.from_config(config, dtype=dtype).state_dict())
    layer = {key.removeprefix("blocks.1."): value.double() for key, value in weights.items()}
    tolerance = 1e-5 if dtype == torch.float32 else 0.01
    remaining, ramp, zigzag = 2 / 3, 10 / 15, -((3 / 7) ** 2)  # Of channel 10 in the middle layer.
    powers = {"x_r": 0.2, "x_g": 0.2, "x_w": 0.9, "x_a": 0.9, "x_k": 0.7, "x_v": 0.7}
    expected = {f"att.{name}": 1 - (10 / 16) ** (power * remaining) for name, power in powers.items()} | {
        "ffn.x_k": 1 - (10 / 16) ** remaining**4,
        "att.w0": -5.5 + 6 * ramp ** (1 + 0.5**0.3) + 2.5 * zigzag,
        "att.a0": -0.19 + 0.3 * zigzag + 0.4 * (ramp - 0.5),
        "att.v0": 0.73 - 0.4 * (ramp - 0.5),
        "att.k_k": 0.71 - 0.1 * (ramp - 0.5),
        "att.k_a": 1.02,
        "att.r_k": -0.04,
        "att.ln_x.weight": (2 / 3) ** 0.7,
        "att.ln_x.bias": 0,
        "ln1.weight": 1,
    }
    assert {key: layer[key].flatten()[10].item() for key in expected} == pytest.approx(expected, rel=tolerance)

    gains = {"att.receptance.weight": 1, "att.value.weight": 1, "ffn.key.weight": 1, "att.key.weight": 0.1}
    gains |= {"att.output.weight": 0, "ffn.value.weight": 0, "head.weight": 0.5 * math.sqrt(64 / 16)}
    gains |= {f"att.{name}{side}": 0.1 * math.sqrt(32 / 16) * (side == 2) for name in "wavg" for side in (1, 2)}
    for key, gain in gains.items():
        assert torch.linalg.svdvals(layer[key]).tolist() == pytest.approx([gain] * 16, rel=tolerance), key
    assert 0.9e-4 < weights["emb.weight"].abs().max() < 1.01e-4


@pytest.mark.parametrize(("width", "ranks"), [(64, [32] * 4), (512, [64, 64, 32, 128]), (2048, [128, 128, 64, 224])])
def test_the_default_ranks_are_the_originals(width, ranks):
    config = Rwkv7Config(hidden_size=width)
    assert [getattr(config, f"{name}_low_rank_dim") for name in ("decay", "a", "v", "gate")] == ranks


def test_packed_documents_equal_separate_ones(model, ids):
    positions = torch.cat([torch.arange(length) for length in (4, 1, 8)])[None]
    separate = torch.cat([model(part).logits for part in ids.split([4, 1, 8], 1)], 1)
    assert_close(model(ids, position_ids=positions).logits, separate)


def test_padding_anywhere_changes_nothing_even_after_a_cache(model, ids):
    mask = torch.tensor([[0] * 3 + [1] * 10, [1] * 4 + [0] * 4 + [1] * 5, [1] * 9 + [0] * 4]).bool()
    first = model(ids[:, :6], attention_mask=mask[:, :6])
    second = model(ids[:, 6:], attention_mask=mask, cache=first.cache)
    for logits in model(ids, attention_mask=mask).logits, torch.cat([first.logits, second.logits], 1):
        for row, real in enumerate(mask):
            assert_close(logits[row, real], model(ids[row, real][None]).logits[0])


def test_a_cache_is_left_unchanged_and_one_of_another_kind_is_refused(model, ids):
    cache, expected = model(ids[:, :-1]).cache, model(ids).logits[:, -1:]
    for each in cache, cache, cache.detach():
        assert_close(model(ids[:, -1:], cache=each).logits, expected)
    with pytest.raises(TypeError, match="cannot use a DynamicCache"):
        model(ids, cache=DynamicCache())


@pytest.mark.parametrize("beams", [1, 3])
def test_padded_generation_with_a_cache_equals_single_prompts_without(model, ids, beams):
    settings = {"max_new_tokens": 5, "do_sample": False, "num_beams": beams, "pad_token_id": 0}
    mask = torch.arange(13) >= torch.tensor([[0], [7]])
    together = model.generate(ids[:2], attention_mask=mask.long(), **settings)
    for row, real in enumerate(mask):
        assert_close(together[row, -5:], model.generate(ids[row, real][None], use_cache=False, **settings)[0, -5:])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_gradients_of_packed_documents(model, ids, gradients, reentrant):
    inputs = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(13)[None] % 5}
    expected = gradients(model.train(), model(**inputs).loss)
    assert all(gradient.any() for gradient in expected.values())
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradients(model, model(**inputs).loss), expected)


def test_a_long_batch_in_segments_equals_the_whole(model, gradients, monkeypatch):
    ids = torch.randint(19, (2, 140))
    inputs = {"labels": ids, "position_ids": torch.arange(140)[None] % 90, "attention_mask": ids > 1}
    expected = gradients(model, model(ids, **inputs).loss)
    monkeypatch.setattr("hf_pretrain.models.rwkv7_layers.SEGMENT_ELEMENTS", 1)
    lengths = []
    model.model.layers[1].attn.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    assert_close(gradients(model, model(ids, **inputs).loss), expected)
    assert lengths == [64, 64, 12]


def test_l2_wrap_adds_a_gradient_that_follows_the_losss_scale_and_no_value(ids, gradients):
    model = random_model()
    output = model(ids, labels=ids)
    logits = model(ids).logits[:, :-1]
    plain = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
    assert_close(output.loss, plain)
    penalized = plain + 0.5e-4 * logits.amax(-1).square().mean()
    assert_close(gradients(model, 3 * output.loss), gradients(model, 3 * penalized), atol=1e-10, rtol=0)


@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_near_fp32(ids, gradients, autocast):
    model = random_model(has_start_states=True).float()
    expected = gradients(model, model(ids, labels=ids).loss)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = (model if autocast else model.bfloat16())(ids, labels=ids).loss
    actual, expected = (torch.cat([x.flatten() for x in each.values()]) for each in (gradients(model, loss), expected))
    assert 0 < (actual - expected).norm() < 0.15 * expected.norm()


def test_resizing_keeps_the_old_logits(ids):
    model = random_model()
    expected = model(ids).logits
    model.resize_token_embeddings(24, mean_resizing=False)
    assert_close(model(ids).logits[..., :19], expected)
    assert model(ids + 5, labels=ids + 5).loss.isfinite()


@pytest.mark.parametrize("targets", [None, "all-linear"])
def test_lora_adapters_train_and_load_merged_or_not(targets, ids, tmp_path):
    random_model().float().save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    adapted = get_peft_model(copy.deepcopy(base), LoraConfig(target_modules=targets, init_lora_weights=False))
    output = adapted(ids, labels=ids)
    output.loss.backward()
    trained = {name: weight for name, weight in adapted.named_parameters() if weight.requires_grad}
    assert all(".lora_A." in name or ".lora_B." in name for name in trained)
    assert all(weight.grad.any() for weight in trained.values())
    adapted.save_pretrained(tmp_path / "adapter")
    base.load_adapter(str(tmp_path / "adapter"))
    for loaded in base, load_pretrained(tmp_path / "adapter")[0]:
        assert_close(loaded(ids).logits, output.logits, atol=1e-4, rtol=0)


def test_muon_takes_a_blocks_six_matrices_and_no_low_rank_factor():
    model = tune_states(random_model())
    chosen = muon_blocks(model)
    names = {name for name, weight in model.model.layers[1].named_parameters() if weight in chosen}
    assert names == {*(f"attn.{name}_proj.weight" for name in "rkvo"), "ffn.key.weight", "ffn.value.weight"}
