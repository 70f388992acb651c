import pytest
import torch
from transformers import Starcoder2ForCausalLM

from hf_pretrain.files.settings import read_settings
from hf_pretrain.runs.ppo import PPOOptions, ThroughputTask, parse_ppo_arguments
from hf_pretrain.runs.presets import presets


def task_of(preset, *flags):
    argv = ["--config", f"ppo-{preset}", "--tensor_parallel_size", "1", *flags]
    return ThroughputTask(*parse_ppo_arguments(PPOOptions, recipe="train_ppo", argv=argv))


@pytest.mark.parametrize(
    ("preset", "billions", "heads", "tensor_parallel", "batch", "minibatch", "chunk", "unfrozen"),
    [
        ("1.3b", 1.31, 16, 1, 16, 16, 128, -1),
        ("6.7b", 6.65, 32, 1, 4, 4, 16, -1),
        ("13b", 12.84, 40, 2, 16, 4, 16, -1),
        ("20b", 20.24, 64, 4, 16, 2, 16, -1),
        ("33b", 29.96, 56, 8, 32, 4, 32, -1),
        ("66b", 65.70, 72, 8, 32, 2, 32, 32),
    ],
)
def test_presets(preset, billions, heads, tensor_parallel, batch, minibatch, chunk, unfrozen):
    task = task_of(preset, "--num_prompts", "96")
    with torch.device("meta"):
        policy = task.policy()
    args, config = task.args, task.options.ppo_config()
    assert policy.num_parameters() / 1e9 == pytest.approx(billions, abs=0.005)
    assert policy.config.num_attention_heads == heads
    assert read_settings(presets()[f"ppo-{preset}"]).get("tensor_parallel_size", [1])[0] == tensor_parallel
    assert (args.per_device_train_batch_size, args.gradient_accumulation_steps) == (minibatch, batch // minibatch)
    assert (config.chunk_size, config.num_rollouts, config.num_layers_unfrozen) == (chunk, chunk, unfrozen)
    assert (config.init_kl_coef, config.scale_reward, config.ppo_epochs) == (0.05, "ref", 1)
    assert (config.seq_length, config.gen_kwargs["min_new_tokens"], config.gen_kwargs["max_new_tokens"]) == (
        512,
        256,
        256,
    )
    assert (args.learning_rate, args.adam_beta1, args.adam_beta2, args.weight_decay) == (6e-5, 0.9, 0.95, 1e-6)
    assert (args.lr_scheduler_type, task.max_steps) == ("cosine", 96 // batch)
    assert len(task.tokenizer.encode(task.prompts[0]["prompt"])) == 256


def test_the_reward_runs_a_language_model_over_every_sample(monkeypatch):
    shapes, forward = [], Starcoder2ForCausalLM.forward

    def watched(self, input_ids, **inputs):
        shapes.append(tuple(input_ids.shape))
        return forward(self, input_ids, **inputs)

    monkeypatch.setattr(Starcoder2ForCausalLM, "forward", watched)
    task = task_of("throughput-tiny")
    assert task.reward_fn()(samples=[row["prompt"] * 2 for row in task.prompts[:10]]) == [0.5] * 10
    assert shapes == [(8, 32), (2, 32)]
