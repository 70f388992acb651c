import json
import shutil
from pathlib import Path

import pytest
import torch

from hf_pretrain import cli
from hf_pretrain.data.text import Corpus
from hf_pretrain.data.text.token_files import store
from hf_pretrain.errors import InputError
from hf_pretrain.recipes import pretrain_lm, pretrain_rwkv
from tests.data.text.test_token_files import as_text, flat, ids_in, leading, llmc, megatron, random_documents, words

SMALL = "--hidden_size 32 --num_hidden_layers 1 --max_length 32 --per_device_train_batch_size 2 --max_steps 2"
DOCUMENTS = random_documents(200)


@pytest.fixture(autouse=True)
def data(in_a_new_folder):
    words().save_pretrained("words")
    Path("data").mkdir()
    megatron(Path("data"), DOCUMENTS)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_mixture_of_layouts_trains_and_resumes_after_its_files_have_moved(weights, history, streaming):
    def run(folder, flags):
        sources = f"{folder}/a.v1 {folder}/web* {folder}/train.bin --token_dtype uint16 --data_weights 2 1 1"
        command = f"--data {sources} --tokenizer_path words {SMALL} --streaming {streaming} --save_steps 1 {flags}"
        pretrain_lm.main(command.split())

    llmc(Path("data"), leading(DOCUMENTS))
    flat(DOCUMENTS).tofile("data/train.bin")
    run("data", "--output_dir whole")
    assert history("whole", "eval_loss")
    shutil.move("data", "moved")
    run("moved", "--output_dir resumed --resume_from_checkpoint whole/checkpoint-1")
    torch.testing.assert_close(weights("resumed"), weights("whole"), rtol=0, atol=0)


def test_rwkv_trains_on_binidx_and_its_model_inspects_and_evaluates_it(refusal, capsys):
    command = f"--data data/a.v1 {SMALL} --output_dir run".split()
    assert "--tokenizer_path" in refusal(pretrain_rwkv.main, command)
    pretrain_rwkv.main([*command, "--tokenizer_path", "words"])
    capsys.readouterr()
    cli.main(["evaluate", "run", "--data", "data", "--json"])
    total = json.loads(capsys.readouterr().out)["total"]
    assert (total["documents"], total["tokens"]) == (200, len(flat(DOCUMENTS)) - 200)
    flat([[1, 2, 3, 99]]).tofile("bare.bin")
    cli.main(["inspect", "run", "--data", "bare.bin", "--token_dtype", "uint16"])
    assert "document 1: 4 tokens, of which 3 count" in capsys.readouterr().out


def test_tokenized_shards_bring_their_tokenizer_and_need_no_scan(monkeypatch):
    monkeypatch.setattr(store, "_scan", None)
    as_text(Path("a.txt"), DOCUMENTS)
    cli.main(["tokenize", "--data", "a.txt", "--tokenizer_path", "words", "--output", "sets/a"])
    assert len(Corpus(sorted(Path("sets/a").iterdir())).tokenize(words())) == len(DOCUMENTS)
    shutil.copy("sets/a/00000.ds", "sets/a/stale.ds")
    for path in ("sets", "sets/a", "sets/a/00000.ds"):
        documents = Corpus(path).tokenize(words())
        assert (ids_in(documents), documents.start_token_id) == ([[99, *ids] for ids in DOCUMENTS], 99)
        with pytest.raises(InputError, match="another vocabulary"):
            Corpus(path).tokenize(words(size=101))
    cli.main(["inspect", "--data", "sets/a"])
    for recipe in (pretrain_lm, pretrain_rwkv):
        recipe.main(f"--data sets/a {SMALL} --output_dir {recipe.__name__} --eval_strategy no".split())
        assert json.loads(Path(recipe.__name__, "config.json").read_text())["vocab_size"] == 100

    for path in Path("sets/a").iterdir():
        if path.name not in ("plan.json", "tokenizer"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(InputError, match="is incomplete"):
        Corpus("sets")
