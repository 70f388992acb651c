"""The shared checks pass for a correct trainer, and fail for a faulty one."""

import pytest
import torch
from transformers import Trainer

from benchmarks.gpu import llama
from hf_pretrain import CausalLMTrainer
from hf_pretrain.optim.muon import orthogonalize
from tests.gpu.training import assert_resume_is_exact, assert_update_matches_cpu, train
from tests.ops.wkv.definition import relative_error
from tests.trainers.decoders import decoder, documents

ROWS = [row | {"labels": row["input_ids"]} for row in documents([12] * 8)]


def llama_trainer(args, **changes):
    return Trainer(decoder("llama", use_cache=False, **changes), args, train_dataset=ROWS)


@pytest.mark.parametrize("settings", [{}, {"bf16": True}, {"fp16": True, "torch_compile": True}], ids=str)
def test_the_stock_trainer_makes_the_cpus_update(settings, tmp_path):
    trained = assert_update_matches_cpu(llama_trainer, tmp_path, max_steps=2, **settings)
    assert [step.attention_calls for step in trained.steps] == [2, 2]


def test_a_wrong_gradient_of_one_small_parameter_is_found(tmp_path):
    def build(args):
        trainer = llama_trainer(args)
        trainer.model.model.norm.weight.register_hook(lambda grad: grad * 1.2 if grad.is_cuda else grad)
        return trainer

    with pytest.raises(AssertionError, match=r"\{'model\.norm\.weight': [0-9.]+\}"):
        assert_update_matches_cpu(build, tmp_path, bf16=True)


def test_the_stock_trainer_resumes_exactly_with_dropout(tmp_path):
    assert_resume_is_exact(lambda args: llama_trainer(args, attention_dropout=0.3), tmp_path, bf16=True)


def test_a_resume_that_forgets_the_devices_generator_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda.random, "set_rng_state", lambda state: None)
    with pytest.raises(AssertionError, match="not equal"):
        assert_resume_is_exact(lambda args: llama_trainer(args, attention_dropout=0.3), tmp_path, bf16=True)


def test_the_benchmarks_stock_llama_attends_within_documents(tmp_path):
    trainer = llama.stock(llama.TINY, False, {"output_dir": tmp_path, "bf16": True})
    model, examples = trainer.model, llama.documents(llama.TINY)[:3]
    batch = trainer._prepare_inputs(trainer.data_collator(examples))
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), torch.autocast("cuda", torch.bfloat16):
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
        flattened = model(**batch).logits
        model.set_attn_implementation("eager")
        separate = [model(torch.tensor([each["input_ids"]], device="cuda")).logits for each in examples]
    assert relative_error(flattened.float(), torch.cat(separate, 1).float()) < 3e-2


def muon_trainer(args):
    return CausalLMTrainer(decoder("gpt2"), args, train_dataset=ROWS, max_length=12, muon=True)


def test_muon_iterates_in_bf16_near_the_cpus_update_and_resumes(tmp_path):
    """Rounding to bf16 changes the directions of the smallest singular values, which the iteration magnifies."""
    gradient = torch.randn(3, 64, 96, generator=torch.Generator().manual_seed(0))
    update = orthogonalize(gradient.cuda())
    assert update.dtype == torch.bfloat16
    assert relative_error(update.float().cpu(), orthogonalize(gradient)) < 5e-2
    assert_resume_is_exact(muon_trainer, tmp_path, bf16=True)
    step = train(muon_trainer, tmp_path, max_steps=3, optim="adamw_torch_fused", logging_nan_inf_filter=False).steps[1]
    assert step.waits.total() == 1, step.waits
