"""The load balance that a mixture of experts logs."""

import pytest
import torch
from transformers import TrainingArguments

from hf_pretrain import CausalLMTrainer
from hf_pretrain.fastpaths.expert_load import ExpertLoad
from tests.trainers.decoders import decoder, documents, logged


def plain_balance(model, examples):
    """From the routers' logits, one document at a time."""
    loads = 0
    for example in examples:
        logits = model(torch.tensor([example["input_ids"]]), output_router_logits=True).router_logits
        chosen = [layer.topk(model.config.num_experts_per_tok).indices.flatten() for layer in logits]
        loads += torch.stack([each.bincount(minlength=model.config.num_local_experts) for each in chosen]).double()
    return (loads.amax(1) / loads.mean(1)).max().item(), (loads == 0).double().mean().item()


@pytest.mark.parametrize(("router_loss", "checkpointing"), [(False, True), (True, False)])
def test_the_balance_covers_the_real_tokens_since_the_last_log(tmp_path, router_loss, checkpointing):
    model, examples = decoder("mixtral"), documents([16, 3, 9, 11, 2, 13])
    expected = plain_balance(model, examples)
    model.config.output_router_logits = router_loss
    settings = {"learning_rate": 0, "per_device_train_batch_size": 1, "num_train_epochs": 1, "logging_steps": 2}
    args = TrainingArguments(tmp_path, use_cpu=True, gradient_accumulation_steps=2, save_strategy="no", **settings)
    if checkpointing:
        model.activation_checkpointing_enable()
    trainer = CausalLMTrainer(model, args, train_dataset=examples, max_length=16)
    trainer.train()
    assert logged(trainer, "expert_imbalance") == [pytest.approx(expected[0])]
    assert logged(trainer, "idle_experts") == [pytest.approx(expected[1])]


def test_watching_breaks_no_graph_and_compiles_once_for_all_layers_and_steps():
    model, graphs = decoder("mixtral"), []
    model.set_experts_implementation("batched_mm")
    load = ExpertLoad(model)
    run = torch.compile(lambda block, x: block(x), fullgraph=True, backend=lambda graph, _: graphs.append(1) or graph)
    for _ in range(2):
        with load.watching():
            for layer in model.model.layers:
                run(layer.mlp, torch.randn(1, 3, model.config.hidden_size))
        load.count(torch.tensor([[True, False, False]]), model.device)
        assert load.report(lambda counts: counts[None]) == {"expert_imbalance": 2, "idle_experts": 0.5}
    assert len(graphs) == 1
