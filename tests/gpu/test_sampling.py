"""The samplers on a CUDA device: their waits and shapes, and compiled steps and CUDA graphs against eager ones."""

import contextlib
import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from hf_pretrain.trainers.rl.samplers import (
    BuiltinSampler,
    ContinuousBatchingSampler,
    Distribution,
    Request,
    graphs,
    preallocated,
)
from tests.gpu import simulated
from tests.gpu.observer import observe
from tests.gpu.recording import TapedGraph
from tests.gpu.test_ppo import sample as sample_rollouts
from tests.gpu.training import COMPILE_BACKEND, arguments
from tests.trainers.decoders import decoder, logged
from tests.trainers.rl.plain import policy, ppo_trainer
from tests.trainers.rl.test_samplers import (
    DISTRIBUTION,
    REQUESTS,
    Operators,
    assert_sampled_plainly,
    plain_logprobs,
    sample,
)

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")  # In the compiler's imports.

LAYERS = 2
WIDE_HEADS = {"head_dim": 16}  # So that SDPA takes the kernel that it takes for a real model.
LONGER = [Request([*request.ids, *range(10, 25)], index) for index, request in enumerate(REQUESTS[:7])]
on_a_card = pytest.mark.skipif(simulated.is_active(), reason="needs a card, or is too slow without one")


def on_cpu(model):
    return copy.deepcopy(model).cpu()


def bf16():
    return torch.autocast("cuda", torch.bfloat16)


@pytest.fixture
def recordings(monkeypatch):
    """Lists the graphs that are recorded: real ones on a card, and else tapes. Short texts get several shapes."""
    if simulated.is_active():
        monkeypatch.setattr(torch.cuda, "CUDAGraph", TapedGraph)
    made, record = [], graphs.Recorder.record
    monkeypatch.setattr(graphs.Recorder, "record", lambda *args: made.append(1) or record(*args))
    monkeypatch.setattr(preallocated, "_RECORDED_SHAPES", (16, 1))
    return made


@pytest.mark.parametrize(("top_p", "reads"), [(1.0, 2), (0.9, 17)])
def test_sampling_waits_at_most_once_a_token_and_has_few_shapes(top_p, reads):
    model, sampler, distribution = decoder("llama").cuda(), BuiltinSampler(), Distribution(16, top_p=top_p)
    sample(model, REQUESTS[:1], Distribution(1), sampler)  # This tries the shortcuts.
    with observe() as seen:
        completions = sample(model, REQUESTS, distribution, sampler)
    assert seen.reads.total() <= reads + 3  # And twice for the prompts' mask, and once for the log-probabilities.
    assert not seen.uploads
    assert len(seen.sdpa) == 2  # The prefill's, and every step's.
    assert_sampled_plainly(on_cpu(model), completions, REQUESTS, distribution)


@pytest.mark.parametrize(
    ("name", "top_p"), [("llama", 0.9), pytest.param("rwkv7", 1.0, marks=on_a_card), ("bloom", 1.0)]
)
def test_rows_that_end_between_reads_are_cut(name, top_p):
    model, distribution = decoder(name).cuda(), Distribution(20, top_p=top_p, end_tokens=DISTRIBUTION.end_tokens)
    assert_sampled_plainly(on_cpu(model), sample(model, REQUESTS, distribution), REQUESTS, distribution)


def test_weights_are_cast_once_and_keys_are_cached_in_bf16():
    model = get_peft_model(decoder("llama"), LoraConfig(r=2, target_modules=["q_proj"])).cuda()
    frozen, sampler = model.get_base_model().model.layers[0].mlp.down_proj.weight, BuiltinSampler()
    with bf16():
        sample(model, REQUESTS[:1], Distribution(1), sampler)  # This tries the shortcuts.
    with bf16(), Operators() as seen:
        sample(model, REQUESTS, Distribution(4), sampler)
    assert seen.casts[frozen.shape] == LAYERS
    assert not seen.casts[len(REQUESTS), 2, 64, 4]  # The visible keys, which autocast would cast for SDPA.


@pytest.mark.parametrize(
    ("name", "options", "precision"),
    [
        pytest.param("llama", {"cuda_graphs": True}, "fp32", id="graphs"),
        pytest.param("mistral", {"cuda_graphs": True}, "bf16", id="graphs-bf16-window-lora"),
        pytest.param("llama", {"compile": COMPILE_BACKEND}, "fp32", id="compiled", marks=on_a_card),
        pytest.param("llama", {"compile": COMPILE_BACKEND, "cuda_graphs": True}, "bf16", id="both", marks=on_a_card),
    ],
)
def test_compiled_and_recorded_steps_give_the_eager_log_probabilities(name, options, precision, recordings, caplog):
    model, sampler = decoder(name, **WIDE_HEADS).cuda(), BuiltinSampler(**options)
    if name == "mistral":
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    for requests in (REQUESTS, LONGER) if simulated.is_active() else (REQUESTS, REQUESTS, LONGER):
        recordings.clear()
        with bf16() if precision == "bf16" else contextlib.nullcontext():
            completions = sample(model, requests, sampler=sampler)
        assert (len(recordings) > 1) == ("cuda_graphs" in options)
        reference = on_cpu(model)
        if precision == "fp32":
            assert_sampled_plainly(reference, completions, requests)
        for request, (ids, logprobs) in zip(requests, completions, strict=True):
            expected = plain_logprobs(reference, request.ids, ids, DISTRIBUTION)[range(len(ids)), ids]
            assert logprobs == pytest.approx(expected.tolist(), abs=0.1)
        with torch.no_grad():  # An update, which moves log-probabilities by about 1.
            for weight in model.parameters():
                weight.add_(0.1 * torch.randn(weight.shape).cuda())
    assert "Sampling" not in caplog.text


def test_all_blocks_and_lengths_share_one_graph():
    model, sampler = decoder("llama", num_hidden_layers=3).cuda(), BuiltinSampler(compile="eager")
    model.reference = copy.deepcopy(model)  # A trainer hangs one on the model. Its blocks are not the policy's.
    # Each crosses into another block of columns.
    batches = [[Request([index + 7] * width, index) for index in range(3)] for width in (63, 127)]
    with observe() as seen:
        completions = [sample(model, requests, Distribution(4), sampler) for requests in batches]
    assert seen.graphs.total() == 1, seen.recompiles
    assert not seen.graph_breaks
    for requests, found in zip(batches, completions, strict=True):
        assert_sampled_plainly(on_cpu(model), found, requests, Distribution(4))


def test_a_compiler_that_fails_leaves_the_eager_step(caplog, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, backend: compile(function, backend=lambda *_: 1 / 0))
    model = decoder("llama").cuda()
    assert_sampled_plainly(
        on_cpu(model), sample(model, REQUESTS[:2], sampler=BuiltinSampler(compile="tvm")), REQUESTS[:2]
    )
    assert "Sampling runs uncompiled: the compiler fails with ZeroDivisionError" in caplog.text


def test_a_model_that_waits_for_the_device_gets_no_graphs(recordings, caplog):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = decoder("llama", rope_parameters=rope).cuda()
    assert_sampled_plainly(
        on_cpu(model), sample(model, REQUESTS[:2], sampler=BuiltinSampler(cuda_graphs=True)), REQUESTS[:2]
    )
    assert not recordings
    assert "no CUDA graphs: LlamaForCausalLM reads from the GPU" in caplog.text


def test_ppo_with_graphs_keeps_its_values_and_frozen_layers_outputs(recordings, tmp_path):
    settings = {"num_layers_unfrozen": 1, "gen_kwargs": {"min_new_tokens": 5}}
    expected = sample_rollouts(ppo_trainer(policy(), arguments(tmp_path, use_cpu=True), **settings))
    found = sample_rollouts(ppo_trainer(policy(), arguments(tmp_path), cuda_graphs=True, **settings))
    assert recordings
    for rollout, plain in zip(found, expected, strict=True):
        torch.testing.assert_close(rollout.tensors(), plain.tensors(), atol=1e-4, rtol=0, check_device=False)


@on_a_card
def test_ppo_trains_with_a_compiled_and_recorded_step(recordings, tmp_path):
    logging = {"logging_strategy": "steps", "logging_steps": 1}
    args = arguments(tmp_path, max_steps=3, per_device_train_batch_size=4, bf16=True, **logging)
    settings = {"ppo_epochs": 1, "gen_kwargs": {"min_new_tokens": 5}, "compile_sampling": True, "cuda_graphs": True}
    trainer = ppo_trainer(policy(**WIDE_HEADS), args, **settings)
    trainer.train()
    assert len(recordings) >= 3
    assert max(logged(trainer, "logprob_gap")) < 0.03


@on_a_card
def test_recordings_share_their_memory(recordings):
    model, sampler, reserved = decoder("llama", **WIDE_HEADS).cuda(), BuiltinSampler(cuda_graphs=True), []
    for _ in range(6):
        sample(model, sampler=sampler)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[2]


@on_a_card
def test_continuous_batching_gives_the_models_log_probabilities():
    reference = decoder("llama", **WIDE_HEADS)
    model = copy.deepcopy(reference).cuda()
    for request, (ids, logprobs) in zip(REQUESTS, sample(model, sampler=ContinuousBatchingSampler()), strict=True):
        expected = plain_logprobs(reference, request.ids, ids, DISTRIBUTION)[range(len(ids)), ids]
        assert logprobs == pytest.approx(expected.tolist(), abs=1e-3)
