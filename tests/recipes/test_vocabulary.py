"""A run keeps the vocabulary that it began with, which is known by its contents."""

import json
import os
import shutil
from pathlib import Path

import pytest

from hf_pretrain import InputError
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from hf_pretrain.files import cache
from hf_pretrain.formats.tokenizers import load_tokenizer
from hf_pretrain.models.tokenization_char import CharTokenizer
from hf_pretrain.recipes import pretrain_baichuan, pretrain_geneformer, pretrain_lm, pretrain_rwkv
from hf_pretrain.runs import Run
from hf_pretrain.trainers.callbacks.curves import TrainingCurves
from tests.data.cells.count_files import COUNTS, h5ad
from tests.trainers.base.runs import trainer_in

SHORT = "--output_dir run --hidden_size 16 --num_hidden_layers 1 --eval_strategy no --save_steps 1 --disable_tqdm true"
TEXT = "--max_length 16 --data a.txt"


@pytest.fixture(autouse=True)
def data(in_a_new_folder, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(Run, "show_sample", lambda *args: None)
    Path("a.txt").write_text("\n".join(f"Line {n} says that it is open{' and busy' * (n % 4)}." for n in range(23)))
    Path("b.txt").write_text("\n".join(f"QUITE OTHER WORDS {n}" for n in range(40)))


def run(recipe, flags, steps):
    recipe.main(f"{SHORT} {flags} --max_steps {steps}".split())


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [(pretrain_baichuan, "--vocab_size 300"), (pretrain_lm, "--vocab_size 280"), (pretrain_rwkv, "")],
)
def test_more_data_is_read_with_the_runs_own_tokenizer(recipe, flags, monkeypatch):
    run(recipe, f"{flags} {TEXT}", 1)
    own = load_tokenizer("run").get_vocab()
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_build_entry", lambda *_: pytest.fail("The same data is tokenized again."))
        run(recipe, f"{flags} {TEXT}", 2)
    run(recipe, f"{flags} {TEXT} b.txt --allow_changes", 3)
    assert load_tokenizer("run/checkpoint-3").get_vocab() == own


def test_a_named_tokenizer_is_known_by_its_contents(capsys):
    characters = sorted(set(Path("a.txt").read_text()))
    CharTokenizer.from_characters(characters).save_pretrained("first")
    shutil.copytree("first", "copy")
    run(pretrain_baichuan, f"{TEXT} --tokenizer_path first", 1)
    run(pretrain_baichuan, f"{TEXT} --tokenizer_path copy", 2)

    CharTokenizer.from_characters(characters[::-1]).save_pretrained("first")
    with pytest.raises(SystemExit):
        run(pretrain_baichuan, f"{TEXT} --tokenizer_path first --allow_changes", 3)
    assert "another vocabulary" in capsys.readouterr().err

    file = Path("copy/tokenizer.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"normalizer": {"type": "Lowercase"}}))
    run(pretrain_baichuan, f"{TEXT} --tokenizer_path copy --allow_changes", 3)
    assert load_tokenizer("run/checkpoint-3").tokenize("Li") == ["L", "i"]


def test_more_cells_are_ranked_by_the_runs_own_medians(capsys):
    second = shutil.move(h5ad(COUNTS[:, ::-1] ** 2), "second.h5ad")
    first = h5ad()
    run(pretrain_geneformer, f"--data {first}", 1)
    own = GeneVocabulary.from_folder("run")
    run(pretrain_geneformer, f"--data {first} {second} --allow_changes", 2)
    assert GeneVocabulary.from_folder("run/checkpoint-2") == own

    Path("ids.json").write_text(json.dumps(own.token_ids))
    Path("medians.json").write_text(json.dumps({gene: median + 1 for gene, median in own.medians.items()}))
    with pytest.raises(SystemExit):
        run(
            pretrain_geneformer,
            f"--data {first} --token_dictionary ids.json --gene_medians medians.json --allow_changes",
            3,
        )
    assert "not the medians" in capsys.readouterr().err


def test_a_trainer_refuses_other_ids_for_the_same_tokens():
    def train(characters, resume, steps):
        trainer = trainer_in("run", max_steps=steps, save_steps=1)
        trainer.remove_callback(TrainingCurves)
        trainer.processing_class = CharTokenizer.from_characters(characters)
        trainer.train(resume, allow_changes=True)

    train("abc", None, 1)
    train("abc", True, 2)
    with pytest.raises(InputError, match="another vocabulary"):
        train("acb", True, 3)
