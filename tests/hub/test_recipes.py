import json
from pathlib import Path

import pytest
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from hf_pretrain.recipes import classify_cells, pretrain_rwkv
from hf_pretrain.runs import RecipeOptions, Run
from tests.hub.runs import NAME, TEXTS, assert_same_logits, follow_the_card, trainer_for


def test_a_recipe_whose_push_failed_is_finished_and_the_same_command_pushes_it(hub, tmp_path, capsys):
    Path("sums.txt").write_text("\n".join(row["text"] for row in TEXTS))
    flags = f"--data {tmp_path}/sums.txt --output_dir {tmp_path}/run --hidden_size 16 --max_length 8 --max_steps 2"
    flags += f" --push_to_hub --hub_model_id {NAME} --hub_strategy end"
    hub.failures["commit"] = [500] * 3
    with pytest.raises(SystemExit, match="2"):
        pretrain_rwkv.main(flags.split())
    assert "hf-pretrain push" in capsys.readouterr().err.splitlines()[-1]

    pretrain_rwkv.main(flags.split())
    assert "is finished" in capsys.readouterr().out
    assert json.loads(hub.files(NAME)["run.json"])["finished"]
    assert b"| --data | sums.txt |" in hub.files(NAME)["README.md"]
    assert_same_logits(follow_the_card(hub), AutoModelForCausalLM.from_pretrained("run"))


def test_a_classifiers_scores_are_pushed_with_it(hub):
    classify_cells.main(
        f"--output_dir run --max_steps 1 --push_to_hub --hub_model_id {NAME} --hub_strategy end".split()
    )
    assert hub.files(NAME)["eval_results.json"] == Path("run/eval_results.json").read_bytes()


def test_a_runs_final_push_merges_an_adapter_whose_base_is_saved_nowhere(hub, tmp_path):
    trainer = trainer_for(tmp_path / "run", max_steps=1, hub_strategy="end")
    trainer.model.add_adapter(LoraConfig(target_modules="all-linear", init_lora_weights=False))
    Run(trainer.args, RecipeOptions(), {}).train(trainer)
    assert_same_logits(follow_the_card(hub), trainer.model, atol=1e-5)  # Merging rounds.
