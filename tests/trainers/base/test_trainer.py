import inspect
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainerCallback

from hf_pretrain import CausalLMTrainer, InputError
from hf_pretrain.trainers.base.flops import FlopCounter
from hf_pretrain.trainers.callbacks.throughput import peak_flops
from tests.trainers.decoders import VOCAB, decoder, documents, logged


def train(args, **options):
    trainer = CausalLMTrainer(
        model=decoder("rwkv"), args=args, train_dataset=documents([12] * 8), max_length=16, **options
    )
    trainer.train()
    return trainer


def test_trainers_private_names_still_mean_what_the_base_relies_on(arguments):
    trainer = Trainer(model=decoder("rwkv"), args=arguments(per_device_train_batch_size=3))
    assert list(inspect.signature(trainer._prepare_inputs).parameters) == ["inputs"]
    saving = inspect.getsource(Trainer._save_checkpoint)
    assert saving.index("self._save_rng_state(output_dir)") < saving.index("self.state.save_to_json")
    assert trainer._get_collator_with_removed_columns(list)([{"labels": 1, "text": 2}]) == [{"labels": 1}]
    assert trainer._train_batch_size == 3
    trainer.args._n_gpu = 2
    assert trainer.args.train_batch_size == 6
    assert "if self._created_lr_scheduler:" in inspect.getsource(Trainer._prepare_for_training)


def test_rate_warms_up_from_the_final_one_and_decays_to_it(arguments):
    trainer = train(arguments(max_steps=5, warmup_steps=2, learning_rate=0.08), final_learning_rate=0.01)
    assert logged(trainer, "learning_rate") == pytest.approx([0.01, 0.045, 0.08, 0.04, 0.02])
    assert trainer.lr_scheduler.get_last_lr()[0] == pytest.approx(0.01)
    trainer.train()
    assert logged(trainer, "learning_rate")[2] == pytest.approx(0.08)


def test_the_best_model_has_the_lowest_perplexity(arguments):
    saving = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}
    trainer = train(arguments(max_steps=3, metric_for_best_model="perplexity", **saving), eval_dataset=documents([12]))
    assert (
        trainer.state.best_metric == min(logged(trainer, "eval_perplexity")) < max(logged(trainer, "eval_perplexity"))
    )


def test_a_final_rate_of_zero_is_refused(arguments):
    with pytest.raises(InputError, match="To decay to 0"):
        train(arguments(), final_learning_rate=0)


def test_reporters_get_tokens_speed_and_mfu(arguments, monkeypatch):
    class Reporter(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            reports.append(dict(logs))

    reports = []
    monkeypatch.setattr("hf_pretrain.trainers.base.trainer.peak_flops", lambda device: 1e9)
    trainer = train(arguments(max_steps=2, per_device_train_batch_size=2), callbacks=[Reporter()])
    assert [report["num_input_tokens_seen"] for report in reports[:2]] == [24, 48]
    assert reports[0]["fill"] == 12 / 16
    flops_per_token = 6 * trainer.model.num_parameters(exclude_embeddings=True)
    assert reports[1]["mfu"] == pytest.approx(reports[1]["tokens_per_second"] * flops_per_token / 1e9)


def test_no_mfu_without_a_known_peak(arguments):
    assert logged(train(arguments(max_steps=1)), "mfu") == []


@pytest.mark.parametrize(
    ("card", "tflops"),
    [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA A100-SXM4-80GB", 312), ("NVIDIA A10G", None)],
)
def test_peak_by_card_name(card, tflops, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: card)
    assert peak_flops(torch.device("cuda")) == (tflops and tflops * 1e12)


def test_flops_count_a_tied_head_and_attention_within_documents():
    model = decoder("gpt2")
    weights = model.num_parameters(exclude_embeddings=True) + VOCAB * 16
    assert FlopCounter(model, causal=True)([3, 5]) == 6 * weights * 8 + 6 * 2 * 16 * (9 + 25)


@pytest.mark.parametrize(("name", "active", "experts"), [("mixtral", 2, 4), ("qwen2-moe", 1, 4), ("gpt-oss", 2, 4)])
def test_flops_count_only_the_experts_that_run(name, active, experts):
    model = decoder(name, num_experts_per_tok=active)
    routed = sum(weight.numel() for key, weight in model.named_parameters() if ".experts." in key)
    weights = model.num_parameters() - VOCAB * 16 - routed + routed * active // experts
    assert FlopCounter(model, causal=True)([3]) == 6 * weights * 3 + 6 * 2 * 16 * 9


def test_flops_of_experts_are_counted_through_an_adapter():
    adapted = get_peft_model(decoder("mixtral"), LoraConfig(target_modules="all-linear", r=2))
    frozen = FlopCounter(decoder("mixtral").requires_grad_(False), causal=True)([3])
    added = sum(weight.numel() for weight in adapted.parameters() if weight.requires_grad)
    assert frozen < FlopCounter(adapted, causal=True)([3]) <= frozen + 6 * added * 3


def test_flops_follow_each_layers_kind_of_attention():
    def attention(model):
        count = FlopCounter(model, causal=True)
        return count([10]) - 10 * count([1]) + 10 * (count([2]) - 2 * count([1])) // 2

    assert attention(decoder("llama")) == 6 * 2 * 16 * 100
    assert attention(decoder("mistral")) == 6 * 2 * 16 * (100 - 4**2)
    assert attention(decoder("hybrid")) == 6 * 16 * 100


def test_a_model_whose_flops_cannot_be_counted_still_trains(arguments, caplog, monkeypatch):
    monkeypatch.setattr("hf_pretrain.trainers.base.flops._attention_widths", lambda config: config.no_such_field)
    assert train(arguments(max_steps=1)).state.total_flos == 0
    assert "FLOPs and MFU are not reported" in caplog.text


@pytest.mark.parametrize("logging_steps", [1, 500])
def test_curves_are_drawn(logging_steps, arguments):
    args = arguments(max_steps=3, logging_steps=logging_steps, eval_strategy="epoch")
    train(args, eval_dataset=documents([9]))
    picture = imread(Path(args.output_dir) / "training_curves.png")
    orange = (picture[..., 0] > 0.95) & (picture[..., 2] < 0.1)
    assert orange.any()


def test_the_bar_shows_loss_and_speed(arguments, capsys):
    trainer = train(arguments(max_steps=2, disable_tqdm=False, eval_strategy="steps"), eval_dataset=documents([9]))
    printed = capsys.readouterr()
    assert f"loss {logged(trainer, 'loss')[-1]:.3f}, {logged(trainer, 'tokens_per_second')[-1]:,.0f} tok" in printed.err
    assert f"step 2: eval_loss {logged(trainer, 'eval_loss')[-1]:.4g}" in printed.out
