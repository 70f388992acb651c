"""PPO, its reward models, and sampling text on a CUDA device."""

import pytest
import torch
from peft import LoraConfig
from transformers import BertForSequenceClassification

from hf_pretrain import InputError, classifier_reward
from hf_pretrain.generation import generate_text
from tests.gpu.observer import observe
from tests.gpu.training import arguments, assert_resume_is_exact, assert_update_matches_cpu, train
from tests.trainers.cells.berts import bert
from tests.trainers.rl.plain import PROMPTS, TOKENIZER, Recorded, policy, ppo_trainer

LAYERS = 2
BF16, FP16 = {"bf16": True}, {"fp16": True}
CHECKPOINTING = {"activation_checkpointing": True}
BATCH = {"per_device_train_batch_size": 4}


def builder(name="llama", lora=False, **options):
    def build(args):
        adapter = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], lora_dropout=0.1) if lora else None
        return ppo_trainer(policy(name), args, trainer={"peft_config": adapter}, **options)

    return build


def sample(trainer):
    """One chunk's rollouts."""
    prompts = trainer._loaders.rows(trainer.train_dataset, training=True)
    return trainer._experience(training=True).generate([prompts.at(index) for index in range(len(prompts))])[0]


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        pytest.param({}, BF16, id="bf16"),
        pytest.param({"lora": True}, FP16 | CHECKPOINTING, id="fp16-lora-checkpointing"),
        pytest.param({"name": "gpt2", "num_layers_unfrozen": 1}, {}, id="fp32-dropout-frozen"),
        pytest.param({"name": "baichuan2-13b"}, FP16, id="fp16-alibi"),
    ],
)
def test_the_update_is_the_cpus_with_few_reads_and_no_cudnn(options, settings, tmp_path):
    rewards = Recorded()
    build = builder(reward_fn=rewards, **options)
    sampling, update = assert_update_matches_cpu(build, tmp_path, max_steps=2, **BATCH, **settings).steps
    on_cpu, on_device = rewards.calls
    assert on_device == on_cpu
    layers = options.get("num_layers_unfrozen", LAYERS) * (2 if settings.get("activation_checkpointing") else 1)
    assert update.attention_calls == layers
    assert update.reads.total() <= 4 + ("fp16" in settings)  # Plain SGD has the loss scaler read its overflow flag.
    assert not update.uploads
    assert not (sampling + update).cudnn_shapes


def test_four_micro_batches_make_at_most_13_reads(tmp_path):
    _, update = train(builder(num_rollouts=8), tmp_path, max_steps=2, gradient_accumulation_steps=4, **BF16).steps
    assert update.reads.total() <= 13
    assert not update.uploads


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        pytest.param(builder(num_layers_unfrozen=1), BF16, id="bf16-frozen"),
        pytest.param(builder(lora=True), FP16 | CHECKPOINTING, id="fp16-lora-checkpointing"),
    ],
)
def test_a_resume_within_a_round_is_exact(build, settings, tmp_path):
    assert_resume_is_exact(build, tmp_path, stop=1, max_steps=3, **BATCH, **settings)


def test_torch_compile_is_ignored_with_a_notice(tmp_path, caplog):
    (step,) = train(builder(), tmp_path, torch_compile=True, **BF16).steps
    assert not step.graphs
    assert caplog.text.count("torch_compile is ignored") == 1


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2", "baichuan-13b"])
@pytest.mark.parametrize("prompts", [PROMPTS * 2, ["ab", "cd", "ea"] * 2], ids=["padded", "unpadded"])
def test_rollouts_are_the_cpus(name, prompts, tmp_path):
    """A GPU samples on past the end of a response, and drops finished rows later."""
    build = builder(name, prompts=prompts, stop_sequences=["dd"], gen_kwargs={"max_new_tokens": 19})
    expected = sample(build(arguments(tmp_path, use_cpu=True)))
    assert len({len(rollout.values) for rollout in expected}) > 2
    for rollout, on_cpu in zip(sample(build(arguments(tmp_path))), expected, strict=True):
        torch.testing.assert_close(rollout.tensors(), on_cpu.tensors(), atol=1e-4, rtol=0)


def test_evaluation_and_a_model_behind_reward_fn_keep_cudnn_out(tmp_path):
    judge = policy().to("cuda", torch.bfloat16)

    def reward(output_ids):
        return [judge(torch.tensor([ids], device="cuda")).logits.sum().item() for ids in output_ids]

    trainer = builder(reward_fn=reward)(arguments(tmp_path, **BF16))
    with observe() as seen:
        trainer.evaluate(PROMPTS)
    assert seen.sdpa
    assert not seen.cudnn_shapes


def test_a_classifier_gives_the_cpus_rewards():
    def rewards(device, dtype):
        model = bert(BertForSequenceClassification).to(dtype)
        return classifier_reward(model, tokenizer=TOKENIZER, label=1, batch_size=2, device=device)(PROMPTS)

    with observe() as seen:
        assert rewards("cuda", torch.float16) == pytest.approx(rewards("cpu", torch.float32), abs=5e-3)
    assert len(seen.sdpa) == 2
    assert not seen.cudnn_shapes


def test_generating_text_keeps_cudnn_out():
    model = policy().to("cuda", torch.bfloat16)
    with observe() as seen:
        generate_text(model, TOKENIZER, "abc", max_new_tokens=3, seed=0)
    assert seen.sdpa
    assert not seen.cudnn_shapes


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_scores_that_are_not_finite_never_reach_the_draw(temperature, monkeypatch):
    model = policy().to("cuda")
    model.lm_head.weight.data[TOKENIZER.encode("a")[0]] = torch.nan
    monkeypatch.setattr(torch, "multinomial", lambda *_, **__: pytest.fail("a GPU would stop at an assert"))
    with pytest.raises(InputError, match="not finite"):
        generate_text(model, TOKENIZER, "abc", max_new_tokens=2, temperature=temperature)
