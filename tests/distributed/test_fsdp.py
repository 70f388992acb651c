"""FSDP2 on real CPU processes, against one plain process."""

import os
import pickle
from pathlib import Path

import pytest
import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Trainer

from hf_pretrain import CausalLMTrainer
from hf_pretrain.distributed import sharded_checkpoints
from hf_pretrain.distributed.engine import Engine
from hf_pretrain.distributed.fsdp_settings import complete_fsdp_keywords
from hf_pretrain.errors import InputError
from hf_pretrain.optim import muon
from hf_pretrain.runs import built_in_shards
from hf_pretrain.trainers.callbacks.curves import TrainingCurves
from tests.launch import launch, launched_arguments, outcomes_of
from tests.trainers.base.test_schedule_free import AveragedSGD
from tests.trainers.decoders import decoder, documents, logged

# Seven rows, so an epoch's last step is short, and one process has nothing to learn from in a part of it.
EXAMPLES = documents([16, 3, 9, 16, 2, 14, 15, 7, 11, 5, 6])
SETTINGS = {
    "learning_rate": 0.02,
    "adam_epsilon": 0.01,  # So large that Adam's steps show a gradient of the wrong size.
    "weight_decay": 0.1,
    "max_grad_norm": 1.5,
    "max_steps": 3,
    "save_strategy": "no",
    "logging_steps": 1,
    "gradient_accumulation_steps": 2,
}
SAVING = {"save_strategy": "steps", "save_steps": 2}
BEST = SAVING | {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
STATE_DICT_TYPES = "FULL_STATE_DICT", "SHARDED_STATE_DICT"
ADAPTERS = {
    "lora": {"target_modules": "all-linear", "modules_to_save": ["norm"], "init_lora_weights": False},
    "tokens": {"target_modules": ["q_proj"], "trainable_token_indices": [3, 40]},
    "tied": {"target_modules": ["lm_head"]},
}
CASES = {
    "tied-muon": {
        "model": "gpt2",
        "muon": True,
        "eval_on_start": True,
        "fsdp_config": {"activation_checkpointing": True},
    },
    "experts-muon": {"model": "mixtral", "muon": True, "fsdp_config": {"reshard_after_forward": False}},
    "scaled-unwrapped": {"model": "granite", "fsdp_config": {"auto_wrap_policy": "NO_WRAP"}, "max_grad_norm": 0},
    "compiled": {"torch_compile_backend": "eager", "activation_checkpointing": True},
    "best": BEST | {"fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}},
    "best-weights-only": BEST | {"save_only_model": True, "adapter": "lora"},
    "schedule-free": SAVING | {"optimizer": (AveragedSGD, {})},
    "bf16": {"bf16": True},
    "new-tokens": {"model": "qwen2", "adapter": "tokens"},
    "adapted-tie": {"model": "qwen2", "adapter": "tied"},
}


def new_trainer(folder, model="llama", adapter=None, muon=False, optimizer=None, kind=CausalLMTrainer, **changes):
    """Two batches of `rows` a step, however many processes share them. Several use FSDP."""
    processes, rows = int(os.environ.get("WORLD_SIZE", 1)), changes.pop("rows", 2)
    settings = SETTINGS | {"per_device_train_batch_size": rows // processes, "fsdp": processes > 1} | changes
    args = launched_arguments(folder, **settings)
    model = decoder(model)
    if adapter:
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(r=3, **ADAPTERS[adapter]))
    trainer = kind(model, args, train_dataset=EXAMPLES, eval_dataset=EXAMPLES, max_length=16, muon=muon)
    trainer.optimizer_cls_and_kwargs = optimizer
    trainer.remove_callback(TrainingCurves)
    return trainer


def finish(trainer, checkpoint=None):
    trainer.train(checkpoint and str(checkpoint))
    if hasattr(trainer.model, "peft_config"):
        trainer.merge_adapter()
    figures = [*logged(trainer, "loss"), *logged(trainer, "grad_norm"), trainer.evaluate()["eval_loss"]]
    trainer.save_model()
    return figures


def assert_same_models(actual, expected, atol=1e-5):
    actual, expected = (load_file(folder / "model.safetensors") for folder in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


def run_case(folder, name, **changes):
    AcceleratorState._reset_state()  # It would keep the earlier case's precision.
    print(f"Case {name}", flush=True)
    return finish(new_trainer(folder / name, **CASES[name] | changes))


def on_two_processes(folder):
    """Everything that needs two processes, since a launch costs more than a check."""
    results = {name: run_case(folder, name) for name in CASES}
    results |= {"refusals": refusals(folder), "failed pass": evaluate_around_a_failed_pass(folder)}
    save_with_accelerate_and_resume(folder)
    return results


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    outcomes = outcomes_of(on_two_processes, folder)
    assert not any(outcome.status for outcome in outcomes), outcomes[0].output[-2500:]
    return folder, outcomes[0]


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")  # One case adapts a tied head on purpose.
@pytest.mark.parametrize("name", CASES)
def test_two_processes_end_on_ones_weights(name, sharded, tmp_path):
    folder, outcome = sharded
    rounding = 0.03 if name == "bf16" else 1e-5
    expected = run_case(tmp_path, name, torch_compile_backend=None)
    assert outcome.result[name] == pytest.approx(expected, rel=max(rounding, 1e-4))
    assert_same_models(folder / name, tmp_path / name, atol=rounding)


def test_the_fast_paths_stay_on(sharded):
    for complaint in ("not fused", "own path", "torch_compile", "Warning"):
        assert complaint not in sharded[1].output.partition("Case new-tokens")[0]  # From there peft is the head.


def run_hybrid(folder):
    shapes, orthogonalize = [], muon.orthogonalize
    muon.orthogonalize = lambda matrices, steps: shapes.append(matrices.shape) or orthogonalize(matrices, steps)
    trainer = new_trainer(folder, muon=True, rows=4, fsdp="hybrid_shard", **SAVING)
    figures, weight = finish(trainer), trainer.model.lm_head.weight
    return figures, weight.device_mesh.mesh.tolist(), len(weight.to_local()), sum(shape[0] for shape in shapes)


def test_hybrid_sharding_copies_across_machines_and_each_matrix_has_one_owner_in_a_copy(tmp_path):
    results = launch(run_hybrid, tmp_path / "four", processes=4, machines=2)
    expected = finish(new_trainer(tmp_path / "one", muon=True, rows=4))
    for figures, mesh, rows, orthogonalized in results:
        assert figures == pytest.approx(expected, rel=1e-4)
        assert (mesh, rows, orthogonalized) == ([[0, 1], [2, 3]], 25, 3 * 14 // 2)
    assert_same_models(tmp_path / "four", tmp_path / "one")
    finish(new_trainer(tmp_path / "resumed", muon=True, rows=4), tmp_path / "four/checkpoint-2")
    assert_same_models(tmp_path / "resumed", tmp_path / "one")


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def build_and_load(folder):
    args = launched_arguments(folder, fsdp="RANK" in os.environ)
    models = {}
    for name in ("rwkv", "open-llama", "mixtral"):
        config = AutoModelForCausalLM.from_pretrained(folder / name).config
        torch.manual_seed(0)
        with built_in_shards(args):
            models[name] = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
            models[f"saved {name}"] = AutoModelForCausalLM.from_pretrained(folder / name, dtype=torch.float32)
            models[f"saved {name}"].resize_token_embeddings(55)
    weights = {(name, key): weight for name, model in models.items() for key, weight in model.named_parameters()}
    held = sum(weight.rows.values.untyped_storage().nbytes() for weight in weights.values() if hasattr(weight, "rows"))
    numbers, before = torch.rand(3), resident_mib()
    with built_in_shards(args):
        layers = [torch.nn.Linear(1024, 1024) for _ in range(30)]
        assert not args.fsdp or resident_mib() - before < 0.6 * 4 * len(layers)
    return {name: weight.detach().clone() for name, weight in weights.items()}, held, numbers


def test_a_model_is_built_or_loaded_in_shards_with_one_processs_values(tmp_path):
    for name in ("rwkv", "open-llama", "mixtral"):
        decoder(name).bfloat16().save_pretrained(tmp_path / name)
    expected, _, next_numbers = build_and_load(tmp_path)
    size = sum(weight.nbytes for weight in expected.values())
    results = launch(build_and_load, tmp_path, processes=3)
    for weights, held, numbers in results:
        torch.testing.assert_close(weights, expected, atol=0, rtol=0)
        assert torch.equal(numbers, next_numbers)
        assert held < 0.45 * size
    assert sum(held for _, held, _ in results) == size


class AcceleratesFSDP(CausalLMTrainer):
    """Trains and saves with accelerate's FSDP, as the release did on GPUs."""

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        state, self._engine = self.accelerator.state, Engine(self)
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
        self.is_fsdp_enabled, self._engine.name, self._engine.checkpoints_weights = True, "FSDP", True

    _save_optimizer_and_scheduler = Trainer._save_optimizer_and_scheduler


def save_with_accelerate_and_resume(folder):
    for kind in STATE_DICT_TYPES:
        new_trainer(folder / kind, kind=AcceleratesFSDP, fsdp_config={"state_dict_type": kind}, **SAVING).train()
        PartialState().distributed_type = DistributedType.MULTI_CPU
        AcceleratorState._reset_state()
        finish(new_trainer(folder / f"resumed-{kind}"), folder / kind / "checkpoint-2")


def test_the_checkpoints_of_accelerates_fsdp_resume(sharded, tmp_path):
    finish(new_trainer(tmp_path))
    for kind in STATE_DICT_TYPES:
        assert_same_models(sharded[0] / f"resumed-{kind}", tmp_path)


def evaluate_around_a_failed_pass(folder):
    trainer = new_trainer(folder)
    before = trainer.evaluate()["eval_loss"]
    with pytest.raises(IndexError):
        trainer.model(torch.tensor([[10**6]]))
    return before, trainer.evaluate()["eval_loss"]


def test_a_forward_pass_that_raises_leaves_the_model_usable(sharded):
    before, after = sharded[1].result["failed pass"]
    assert after == before


def refusals(folder):
    def refusal(function):
        with pytest.raises(InputError) as error:
            function()
        return str(error.value)

    def with_model(model, **keywords):
        return lambda: CausalLMTrainer(model, launched_arguments(folder, fsdp=True), **keywords)

    def adapting_later():
        trainer = new_trainer(folder)
        trainer.evaluate()
        trainer.model.add_adapter(LoraConfig(target_modules=["q_proj"]))
        trainer.train()

    model, prompt = decoder("llama"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return {
        "virtual tokens": refusal(with_model(get_peft_model(decoder("llama"), prompt))),
        "optimizer_cls_and_kwargs": refusal(with_model(model, optimizers=(torch.optim.SGD(model.parameters()), None))),
        "cannot update the shards": refusal(lambda: new_trainer(folder, optim="lomo")),
        "Did you mean LlamaMLP?": refusal(
            lambda: new_trainer(folder, fsdp_config={"transformer_layer_cls_to_wrap": "LamaMLP"})
        ),
        "do not fit 2 processes": refusal(lambda: new_trainer(folder, parallelism_config={"dp_shard_size": 3})),
        "built_in_shards": refusal(with_model(decoder("llama").to("meta"))),
        "added after FSDP": refusal(adapting_later),
    }


def test_what_cannot_be_sharded_is_refused_with_the_reason(sharded):
    for reason, message in sharded[1].result["refusals"].items():
        assert reason in message


@pytest.mark.parametrize(
    ("fsdp", "config", "message"),
    [
        ("ful_shard", None, "Did you mean full_shard?"),
        (True, '{"reshard_after_forward": "sometimes"}', "must be one of"),
        (True, '{"version": 2', "not valid JSON"),
        (True, "missing.json", "missing.json"),
    ],
)
def test_mistakes_in_the_settings(fsdp, config, message):
    with pytest.raises(InputError) as error:
        complete_fsdp_keywords({"fsdp": fsdp, "fsdp_config": config, "use_cpu": True})
    assert message in str(error.value)


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("place", ["metadata", "item"])
def test_loading_a_checkpoint_runs_no_code(place, tmp_path):
    model, mark = torch.nn.Linear(2, 2), tmp_path / "mark"
    optimizer = torch.optim.SGD(model.parameters())
    state = sharded_checkpoints.sharded_state(model, optimizer)
    if place == "item":
        state["optimizer_0"]["optimizer"]["param_groups"][0]["lr"] = LeavesAMark(mark)
    sharded_checkpoints.write_sharded(state, tmp_path)
    metadata = tmp_path / "optimizer_0/.metadata"
    assert str(tmp_path).encode() not in metadata.read_bytes()
    if place == "metadata":
        metadata.write_bytes(pickle.dumps(LeavesAMark(mark)))
    with pytest.raises(InputError, match="optimizer_0"):
        sharded_checkpoints.load_optimizer(model, optimizer, tmp_path)
    assert not mark.exists()
