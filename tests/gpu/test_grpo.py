"""GRPO and RLOO on a CUDA device."""

import pytest
from peft import LoraConfig

from hf_pretrain.trainers.rl.distribution import Distribution
from tests.gpu import simulated
from tests.gpu.training import assert_resume_is_exact, assert_update_matches_cpu, train
from tests.trainers.rl.plain import TOKENIZER, policy
from tests.trainers.rl.plain_grpo import Rounds, batches_of, grpo_trainer, letters

BF16, FP16 = {"bf16": True}, {"fp16": True}
CHECKPOINTING = {"activation_checkpointing": True}
WIDE = {"hidden_size": 32}  # Heads of 8, the smallest that FlashAttention takes.


def builder(name="llama", lora=False, rewards=letters, **options):
    def build(args):
        adapter = LoraConfig(r=2, target_modules=["q_proj", "v_proj"]) if lora else None
        return grpo_trainer(policy(name, noise=0.1, **WIDE), args, rewards, trainer={"peft_config": adapter}, **options)

    return build


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        pytest.param({"beta": 0.1}, BF16, id="bf16"),
        pytest.param({"method": "rloo", "lora": True}, FP16 | CHECKPOINTING, id="fp16-rloo-lora-checkpointing"),
        # The simulated device would take a minute to interpret RWKV's kernels.
        pytest.param({"name": "mistral" if simulated.is_active() else "rwkv", "loss_type": "grpo"}, {}, id="fp32"),
    ],
)
def test_the_update_is_the_cpus(options, settings, tmp_path, monkeypatch):
    # Tokens follow from the random numbers alone, or rounding could make the two runs sample different ones.
    monkeypatch.setattr(Distribution, "draw", lambda _, logprobs, uniforms: (uniforms * len(TOKENIZER)).long())
    rounds = Rounds()
    build = builder(rewards=[letters, rounds], **options)
    step, *_ = assert_update_matches_cpu(build, tmp_path, **batches_of(4, 2), **settings).steps
    on_cpu, on_device = rounds.seen
    assert on_device == on_cpu
    assert not step.cudnn_shapes


def test_an_update_of_four_micro_batches_makes_at_most_13_reads(tmp_path):
    _, update = train(builder(num_iterations=2, beta=0.1), tmp_path, max_steps=2, **batches_of(2, 4), **BF16).steps
    assert update.reads.total() <= 13
    assert not update.uploads


def test_a_resume_inside_a_sampled_batch_is_exact(tmp_path):
    build = builder(num_iterations=2, beta=0.1, importance_sampling_level="sequence")
    assert_resume_is_exact(build, tmp_path, stop=1, max_steps=3, **batches_of(4, 2), **BF16)
