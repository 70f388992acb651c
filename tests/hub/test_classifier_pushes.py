import json
import re

from tests.hub.runs import NAME, follow_the_card
from tests.recipes.test_classifier_recipes import on_genes, report, study


def test_the_scores_of_the_folds_are_pushed_but_not_their_models_or_the_genes(hub, monkeypatch, capsys):
    for name in "draw_confusion", "draw_roc_curves":
        monkeypatch.setattr(f"hf_pretrain.cells.class_plots.{name}", lambda path, *_: path.write_bytes(b"picture"))
    study()
    on_genes(f"--folds 2 --push_to_hub --hub_model_id {NAME}")
    files, scores = hub.files(NAME), report()[1]
    assert json.loads(files["eval_results.json"]) == scores
    assert f"| eval_roc_auc | {scores['eval_roc_auc']:.5g} |" in files["README.md"].decode()
    reports = {name for name in files if name.startswith(("held_out", "all_genes"))}
    assert reports == {"held_out_confusion.csv", "held_out_confusion.png", "held_out_roc.png"}
    assert follow_the_card(hub).config.id2label == {0: "a", 1: "b"}
    assert re.fullmatch(r"\['[ab]', '[ab]', '[ab]'\]", capsys.readouterr().out.splitlines()[-1])
