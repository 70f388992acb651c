"""Real DeepSpeed on two CPU processes, against one plain process."""

import functools
import os

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TrainingArguments

from hf_pretrain import CausalLMTrainer
from hf_pretrain.errors import InputError
from hf_pretrain.files.checkpoints import newest_whole
from hf_pretrain.runs import RecipeOptions, load_model_and_tokenizer
from hf_pretrain.trainers.callbacks.curves import TrainingCurves
from tests.launch import launch, launched_arguments, outcomes_of
from tests.trainers.decoders import decoder, documents, logged

pytest.importorskip("deepspeed")

# Seven rows, so an epoch's last step is short, and one process has nothing to learn from in a part of it.
EXAMPLES = documents([16, 3, 9, 16, 2, 14, 15, 7, 11, 5, 6])
SETTINGS = {
    "learning_rate": 0.02,
    "adam_epsilon": 0.01,  # So large that Adam's steps show a gradient of the wrong size.
    "weight_decay": 0.1,
    "max_grad_norm": 1.5,
    "max_steps": 4,
    "save_steps": 2,
    "logging_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "gradient_accumulation_steps": 2,
}


def new_trainer(folder, run, engine=None, adapt=lambda model: model, **changes):
    """Steps of four rows, however many processes share them, from the model that `start` has saved."""
    replicas = int(os.environ.get("WORLD_SIZE", 1)) // (2 if engine == "tensor_parallel" else 1)
    settings = SETTINGS | {"per_device_train_batch_size": 2 // replicas, "deepspeed": engine} | changes
    args = launched_arguments(folder / run, **settings)
    model = adapt(AutoModelForCausalLM.from_pretrained(folder / "start"))
    trainer = CausalLMTrainer(model, args, train_dataset=EXAMPLES, eval_dataset=EXAMPLES, max_length=16)
    trainer.remove_callback(TrainingCurves)
    return trainer


def start(name, folder):
    decoder(name, **{} if name == "hybrid" else {"num_hidden_layers": 1}).save_pretrained(folder / "start")


def finish(trainer, checkpoint=None):
    trainer.train(checkpoint and str(checkpoint))
    trainer.save_model()
    return {name: logged(trainer, name) for name in ("loss", "grad_norm", "eval_loss", "num_input_tokens_seen")}


def assert_same_models(actual, expected, atol=1e-5):
    actual, expected = (load_file(folder / "model.safetensors") for folder in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


def assert_like_one_process(scenario, folder, engine, **layout):
    """`scenario` leaves a model in the folder that it is given the name of, and returns figures."""
    expected = scenario(folder, "one", None)
    outcomes = outcomes_of(scenario, folder, "several", engine, **layout)
    for outcome in outcomes:
        assert outcome.status == 0, outcome.output
        torch.testing.assert_close(outcome.result, expected, rtol=1e-4, atol=0)
    assert_same_models(folder / "several", folder / "one")
    return outcomes[0].output


def train_and_resume(folder, run, engine, **changes):
    logs = finish(new_trainer(folder, run, engine, **changes))
    finish(new_trainer(folder, f"{run}-resumed", engine, **changes), folder / run / "checkpoint-2")
    return logs


@pytest.mark.parametrize(
    ("engine", "name"),
    [
        ("zero1", "qwen2"),
        ("zero3", "hybrid"),  # Its documents run unpacked, in passes whose number differs between the processes.
        ("tensor_parallel", "llama"),
        ("tensor_parallel", "baichuan2-7b"),
        ("tensor_parallel", "baichuan-13b"),
    ],
)
def test_equals_one_process_and_resumes(engine, name, tmp_path):
    start(name, tmp_path)
    output = assert_like_one_process(train_and_resume, tmp_path, engine)
    assert_same_models(tmp_path / "several-resumed", tmp_path / "several", atol=0)
    assert "Warning" not in output
    assert "mismatch" not in output

    os.truncate(max((tmp_path / "several/checkpoint-4").glob("global_step4/*optim_states.pt")), 100)
    assert newest_whole(tmp_path / "several").name == "checkpoint-2"


def test_tensor_and_data_parallelism_together(tmp_path):
    start("open-llama", tmp_path)
    assert_like_one_process(plain_run, tmp_path, "tensor_parallel", processes=4)


def plain_run(folder, run, engine):
    return finish(new_trainer(folder, run, engine))


def offloaded_sgd(folder, run, engine):
    return finish(new_trainer(folder, run, engine, optim="sgd", learning_rate=0.1))


@pytest.mark.parametrize("engine", ["zero2_offload", "zero3_offload"])
def test_offloading_keeps_the_chosen_optimizer(engine, tmp_path):
    start("baichuan2-7b", tmp_path)
    assert_like_one_process(offloaded_sgd, tmp_path, engine)


def in_any_order(folder, run, engine, trainings):
    trainer = new_trainer(folder, run, engine, optim="sgd", max_steps=1, eval_strategy="no", save_strategy="no")
    trainer.save_model(folder / f"{run}-untrained")
    losses = [trainer.evaluate()["eval_loss"]]
    for _ in range(trainings):
        finish(trainer)
        losses.append(trainer.evaluate()["eval_loss"])
    return losses


@pytest.mark.parametrize(("engine", "trainings"), [("zero2", 2), ("zero3", 2), ("tensor_parallel", 1)])
def test_saving_evaluating_and_training_in_any_order(engine, trainings, tmp_path):
    start("open-llama", tmp_path)
    assert_like_one_process(functools.partial(in_any_order, trainings=trainings), tmp_path, engine)
    assert_same_models(tmp_path / "several-untrained", tmp_path / "start", atol=0)


def best_of_three(folder, run, engine):
    settings = {"max_steps": 3, "eval_steps": 1, "save_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "is_second", "greater_is_better": True}
    trainer = new_trainer(folder, run, engine, activation_checkpointing=True, **settings | best)
    trainer.compute_metrics = lambda _: {"is_second": float(trainer.state.global_step == 2)}
    finish(trainer)
    return trainer.evaluate()["eval_loss"]


def test_the_best_model_comes_back_under_zero3_with_checkpointed_layers(tmp_path):
    start("rwkv", tmp_path)
    assert_like_one_process(best_of_three, tmp_path, "zero3")
    assert_same_models(tmp_path / "several", tmp_path / "several/checkpoint-2", atol=0)


def with_adapters(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"], r=2, task_type="CAUSAL_LM"))


def lora_run(folder, run, engine):
    new_trainer(folder, run, engine, with_adapters).train()
    trainer = new_trainer(folder, run, engine, with_adapters)
    trainer.train(str(folder / run / "checkpoint-2"))
    trainer.merge_adapter()
    trainer.save_model()
    return trainer.evaluate()["eval_loss"]


def test_adapters_resume_and_merge_under_zero3(tmp_path):
    start("open-llama", tmp_path)
    assert_like_one_process(lora_run, tmp_path, "zero3")
    with pytest.raises(AssertionError, match="not close"):
        assert_same_models(tmp_path / "several", tmp_path / "start", atol=1e-4)


def lowered_rate(folder, run, engine):
    finish(new_trainer(folder, run, engine, weight_decay=0))
    changes = {"learning_rate": 0.005, "adam_beta1": 0.5, "max_steps": 5, "weight_decay": 0}
    trainer = new_trainer(folder, run, engine, **changes)
    finish(trainer, folder / run / "checkpoint-2")
    return logged(trainer, "loss")


OWN_OPTIMIZER = {"zero_optimization": {"stage": 2}, "optimizer": {"type": "AdamW"}}


@pytest.mark.parametrize("engine", ["zero3", pytest.param(OWN_OPTIMIZER, id="own-optimizer")])
def test_a_changed_rate_applies_on_resuming(engine, tmp_path):
    start("llama", tmp_path)
    assert "learning_rate was 0.02, now 0.005" in assert_like_one_process(lowered_rate, tmp_path, engine)


def with_the_files_scheduler(folder):
    scheduler = {"type": "WarmupLR", "params": {"warmup_min_lr": 0.007, "warmup_max_lr": 0.007, "warmup_num_steps": 2}}
    trainer = new_trainer(folder, "run", OWN_OPTIMIZER | {"scheduler": scheduler}, learning_rate=0.007)
    trainer.train()
    return logged(trainer, "learning_rate")


def test_a_files_scheduler_replaces_the_arguments_schedule(tmp_path):
    start("llama", tmp_path)
    assert launch(with_the_files_scheduler, tmp_path, processes=1) == [pytest.approx([0.007] * 4)]


def built_in_shards(folder, config):
    args = launched_arguments(folder, deepspeed="zero3")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    held = sum(weight.numel() + weight.ds_tensor.numel() for weight in model.parameters())
    CausalLMTrainer(model, args).save_model()
    return held


@pytest.mark.parametrize("name", ["rwkv-options", "baichuan2-7b", "open-llama"])
def test_a_model_built_in_shards_has_its_own_initial_values(name, tmp_path):
    config = decoder(name, hidden_size=64, vocab_size=200).config
    held = launch(built_in_shards, tmp_path, config)
    plain = AutoModelForCausalLM.from_config(config)
    assert held == [plain.num_parameters() // 2] * 2
    sharded = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    again = AutoModelForCausalLM.from_config(config).state_dict()
    for key, expected in plain.state_dict().items():
        if torch.equal(expected, again[key]):
            assert torch.equal(sharded[key], expected), key
        else:  # Random, and an orthogonal matrix has only one singular value.
            actual, expected = torch.linalg.svdvals(sharded[key]), torch.linalg.svdvals(expected)
            tolerance = 1e-4 if name.startswith("rwkv") else 0.1
            assert (actual - expected).norm() < tolerance * expected.norm(), key


def refusals(folder):
    def refusal(name, engine, adapt=lambda model: model, keywords=(), **settings):
        with pytest.raises(InputError) as error:
            args = launched_arguments(folder, deepspeed=engine, **settings)
            CausalLMTrainer(adapt(decoder(name, **dict(keywords))), args)
        return str(error.value)

    assert "no plan for tensor parallelism" in refusal("rwkv", "tensor_parallel")
    assert "adapters" in refusal("llama", "tensor_parallel", with_adapters)
    assert "share 1 attention head equally" in refusal("llama", "tensor_parallel", keywords={"num_key_value_heads": 1})
    assert "multiple of that many, not 2" in refusal("llama", {"tensor_parallel": {"autotp_size": 4}})
    both = {"tensor_parallel": {"autotp_size": 2}, "zero_optimization": {"stage": 3}}
    assert "does not go with ZeRO stage 3" in refusal("llama", both)
    assert "whole matrices" in refusal("llama", "zero2", optim="adafactor")
    assert "zero_optimization.stage" in refusal("llama", {"zero_optimization": {"stage": 4}})
    assert "optimizer.type is 'AdamV'" in refusal("llama", {"optimizer": {"type": "AdamV"}})
    assert (_alive := launched_arguments(folder, deepspeed="zero3")).deepspeed  # transformers holds it only weakly.
    with pytest.raises(InputError, match="ZeRO-3 loads a model in shards"):
        load_model_and_tokenizer(RecipeOptions(model_name_or_path="trained.pth"), None)
    model = decoder("llama")
    with pytest.raises(InputError, match="discard `optimizers`"):
        optimizers = torch.optim.SGD(model.parameters()), None
        CausalLMTrainer(model, launched_arguments(folder, deepspeed="zero2"), optimizers=optimizers)


def test_what_cannot_work_is_refused_before_training(tmp_path):
    launch(refusals, tmp_path)


def with_stock_arguments(folder, run, engine):
    """Neither use_cpu nor the file's batch settings are there."""
    args = TrainingArguments(folder / run, deepspeed=engine, disable_tqdm=True, **SETTINGS)
    args.per_device_train_batch_size = 2 // int(os.environ.get("WORLD_SIZE", 1))
    model = AutoModelForCausalLM.from_pretrained(folder / "start")
    trainer = CausalLMTrainer(model, args, train_dataset=EXAMPLES, eval_dataset=EXAMPLES, max_length=16)
    trainer.remove_callback(TrainingCurves)
    return finish(trainer)


@pytest.mark.parametrize("engine", [None, pytest.param({"zero_optimization": {"stage": 2}}, id="zero2")])
def test_stock_arguments_on_a_cpu_make_no_independent_copies(engine, tmp_path):
    start("llama", tmp_path)
    assert_like_one_process(with_stock_arguments, tmp_path, engine)


def without_a_launcher(folder):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    trainer = new_trainer(folder, "alone", "zero2")
    finish(trainer)
    return trainer.deepspeed.zero_optimization_stage()


def test_one_device_needs_no_launcher(tmp_path):
    start("llama", tmp_path)
    plain_run(tmp_path, "one", None)
    assert launch(without_a_launcher, tmp_path, processes=1) == [2]
    assert_same_models(tmp_path / "alone", tmp_path / "one")
