import gc
import json

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from peft import LoraConfig
from safetensors.torch import load
from transformers import AutoModelForCausalLM, BertConfig, BertForMaskedLM, BertForSequenceClassification

from hf_pretrain import CellClassifierTrainer, GeneformerTrainer, PPOConfig, PPOTrainer
from hf_pretrain.cli import main
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from hf_pretrain.trainers.callbacks import curves
from tests.hub.runs import NAME, arguments, assert_same_logits, fetch, follow_the_card, tokenizer, trainer_for
from tests.launch import launch, launched_arguments
from tests.trainers.decoders import assert_same_weights, decoder, logged

GENES = [f"ENSG{number:011}" for number in range(12)]
TOKEN_IDS = {token: index for index, token in enumerate(["<pad>", "<mask>", *GENES])}
BERT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def geneformer(folder, **changes):
    torch.manual_seed(0)
    return GeneformerTrainer(
        model=BertForMaskedLM(BertConfig(vocab_size=len(TOKEN_IDS), max_position_embeddings=16, **BERT)),
        args=arguments(folder, **changes),
        train_dataset=[{"input_ids": list(range(2 + cell, 14))} for cell in range(6)],
        token_dictionary=TOKEN_IDS,
        gene_medians=dict.fromkeys(GENES, 1.5),
        mlm_probability=0.4,
    )


def test_a_cell_model_is_published_with_its_genes_and_medians(hub, tmp_path):
    trainer = geneformer(tmp_path / "run", hub_strategy="all_checkpoints", max_steps=2)
    trainer.train()
    trainer.save_model()
    assert all("gene_medians.json" in commit.files for commit in hub.commits(NAME))
    assert GeneVocabulary.from_folder(snapshot_download(NAME, ignore_patterns="*/*")) == trainer.vocabulary
    assert_same_logits(follow_the_card(hub), trainer.model)
    card = hub.files(NAME)["README.md"].decode()
    assert GENES[0] in card and "hidden_states[-2]" in card and "| mlm_probability | 0.4 |" in card
    assert "pipeline_tag" not in card and "trust_remote_code" not in card

    resumed = geneformer(tmp_path / "resumed", push_to_hub=False, max_steps=2)
    resumed.train(fetch("checkpoint-1"))
    assert_same_weights(resumed.model, trainer.model, atol=0)


def test_a_cell_classifiers_card_has_its_classes_and_scores(hub, tmp_path, capsys):
    classes = {0: "B cell", 1: "/T/ *cell*"}
    config = BertConfig(vocab_size=len(TOKEN_IDS), max_position_embeddings=16, id2label=classes, **BERT)
    cells = [{"input_ids": list(range(2 + cell, 14)), "labels": cell % 2} for cell in range(6)]
    trainer = CellClassifierTrainer(
        model=BertForSequenceClassification(config),
        args=arguments(tmp_path, max_steps=1),
        train_dataset=cells,
        eval_dataset=cells,
        token_dictionary=TOKEN_IDS,
    )
    trainer.train()
    accuracy = trainer.evaluate()["eval_accuracy"]
    trainer.push_to_hub()
    loaded = follow_the_card(hub)
    assert capsys.readouterr().out.splitlines()[-1] in classes.values() and loaded.config.id2label == classes
    assert_same_logits(loaded, trainer.model)
    card = hub.files(NAME)["README.md"].decode()
    assert f"| eval_accuracy | {accuracy:.5g} |" in card and "| Classes | B cell, " in card


def ppo(folder, peft_config, **changes):
    return PPOTrainer(
        model=AutoModelForCausalLM.from_pretrained("ada/base"),
        args=arguments(folder, **changes),
        train_dataset=["The 1", "The 2 and", "3 and 3", "4"],
        eval_dataset=["The 5"],
        processing_class=tokenizer(),
        reward_fn=lambda outputs: [float(len(set(output))) for output in outputs],
        ppo_config=PPOConfig(num_rollouts=4, ppo_epochs=1, gen_kwargs={"max_new_tokens": 3}),
        peft_config=peft_config,
    )


@pytest.mark.parametrize("lora", [None, LoraConfig(task_type="CAUSAL_LM", r=2)], ids=["whole", "adapter"])
def test_a_ppo_policy_is_published_and_its_checkpoints_resume(hub, tmp_path, caplog, lora):
    decoder("llama", vocab_size=len(tokenizer())).save_pretrained("base")
    main(["push", "base", "ada/base"])
    trainer = ppo(tmp_path / "run", lora, hub_strategy="all_checkpoints")
    trainer.train()
    reward = trainer.evaluate()["eval_reward"]
    trainer.push_to_hub()
    files = hub.files(NAME)
    assert_same_logits(follow_the_card(hub), trainer.model)
    assert ("adapter_config.json" in files) == bool(lora) and "Not pushed" not in caplog.text
    for row in (f"| eval_reward | {reward:.5g} |", "| num_rollouts | 4 |", "base_model: ada/base"):
        assert row in files["README.md"].decode()

    rollouts = "checkpoint-1/ppo_rollouts_0.safetensors"
    assert load((tmp_path / "run" / rollouts).read_bytes()) and not load(files[rollouts])
    within_a_round, between_rounds = (ppo(tmp_path / name, lora, push_to_hub=False) for name in "ab")
    within_a_round.train(fetch("checkpoint-1"))
    assert len(logged(within_a_round, "loss")) == 3
    between_rounds.train(fetch("checkpoint-2"))
    assert_same_weights(between_rounds.model, trainer.model, atol=0)


def push_and_resume_under_zero3(folder, endpoint):
    assert endpoint == constants.ENDPOINT
    constants.HF_HUB_OFFLINE, constants.HF_HUB_CACHE = False, str(folder / "downloads")
    curves.plot_log = lambda *args: None
    gc.freeze()

    def train(name, checkpoint=None, **settings):
        args = launched_arguments(folder / name, deepspeed=str(folder / "zero3.json"), max_steps=2, **settings)
        trainer = trainer_for(folder, AutoModelForCausalLM.from_pretrained(folder / "start"), args=args)
        trainer.train(checkpoint)
        return trainer

    first = train("run", save_steps=1, push_to_hub=True, hub_model_id=NAME, hub_strategy="all_checkpoints")
    commit = first.push_to_hub()
    with first.accelerator.main_process_first():
        checkpoint = fetch("checkpoint-1")
    train("resumed", checkpoint, save_strategy="no").save_model()
    return commit and commit.oid


def test_under_zero3_the_main_process_pushes_whole_weights_and_checkpoints(hub, tmp_path):
    pytest.importorskip("deepspeed")
    start = decoder("baichuan2-7b", vocab_size=len(tokenizer()))
    start.save_pretrained("start")
    logs = {"enabled": False, "output_path": str(tmp_path / "logs")}  # DeepSpeed pickles this into its checkpoints.
    config = {"zero_optimization": {"stage": 3}, "train_micro_batch_size_per_gpu": "auto", "csv_monitor": logs}
    (tmp_path / "zero3.json").write_text(json.dumps(config))

    assert launch(push_and_resume_under_zero3, tmp_path, hub.url) == [hub.commits(NAME)[-1].sha, None]
    assert len(hub.commits(NAME)) == 3
    pushed = follow_the_card(hub)
    assert not pushed.lm_head.weight.equal(start.lm_head.weight)
    assert f"{start.num_parameters():,} parameters" in hub.files(NAME)["README.md"].decode()
    assert_same_logits(AutoModelForCausalLM.from_pretrained("resumed"), pushed)
