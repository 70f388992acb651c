import io
import json
from pathlib import Path

import pytest
import sentencepiece
import torch
from huggingface_hub import HfApi, constants
from transformers import AutoModelForCausalLM

from hf_pretrain import SentencePieceTokenizer
from hf_pretrain.cli import main
from hf_pretrain.formats import load_pretrained
from hf_pretrain.hub.scrubbing import scrub, without_paths
from hf_pretrain.hub.snapshot import checkpoint_files, model_files
from tests.hub.runs import NAME, TEXTS, assert_same_logits, follow_the_card, tokenizer
from tests.mock_hub import TOKEN
from tests.trainers.decoders import decoder


@pytest.fixture
def model():
    model = decoder("baichuan2-13b", vocab_size=len(tokenizer()))
    model.save_pretrained("saved")
    tokenizer().save_pretrained("saved")
    return model


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(["push", *arguments])
        assert stop.value.code == 2
        return capsys.readouterr().err.splitlines()[-1]

    return run


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_only_the_model_is_pushed_and_its_folder_stays_as_it_was(hub, model, tmp_path, capsys, caplog):
    model.config.corpus = str(tmp_path / "data" / "books.txt")
    model.config.save_pretrained("saved")
    of_a_run = "training_args.bin", "run_flags.json", "checkpoint-3/model.safetensors"
    for name in *of_a_run, "train.py", ".env", "tokens.arrow":
        Path("saved", name).parent.mkdir(exist_ok=True)
        Path("saved", name).write_text(TOKEN)
    before = contents("saved")

    main(["push", "saved", "model", "--message", "First"])
    assert f"{hub.url}/{NAME}/commit/" in capsys.readouterr().out
    assert "no part of the model: tokens.arrow, train.py." in caplog.text
    assert contents("saved") == before
    assert [commit.message for commit in hub.commits(NAME)] == ["First"]
    assert json.loads(hub.files(NAME)["config.json"])["corpus"] == "books.txt"
    assert_same_logits(follow_the_card(hub), model)
    assert_same_logits(load_pretrained(NAME)[0], model)


def test_a_new_push_removes_the_old_weights_and_nothing_else(hub, model):
    main(["push", "saved", NAME])
    HfApi().upload_file(path_or_fileobj=b"notes", path_in_repo="notes.md", repo_id=NAME)
    newer = decoder("baichuan2-13b", noise=0.4, vocab_size=model.config.vocab_size)
    newer.save_pretrained("sharded", max_shard_size="10KB")
    main(["push", "sharded", NAME])
    assert "model.safetensors" not in hub.files(NAME)
    assert {"notes.md", "tokenizer.json"} <= hub.files(NAME).keys()
    assert_same_logits(follow_the_card(hub), newer)


def test_a_folder_saved_without_its_code_gains_it(hub, model):
    config = json.loads(Path("saved/config.json").read_text())
    auto_map = config.pop("auto_map")
    Path("saved/config.json").write_text(json.dumps(config))
    for file in Path("saved").glob("*.py"):
        file.unlink()
    main(["push", "saved", NAME])
    assert json.loads(hub.files(NAME)["config.json"])["auto_map"] == auto_map
    assert "modeling_decoder.py" in hub.files(NAME)
    assert_same_logits(AutoModelForCausalLM.from_pretrained(NAME), model)


def test_a_sentencepiece_file_loses_the_paths_it_was_trained_with(hub, tmp_path):
    Path("corpus.txt").write_text("\n".join(row["text"] for row in TEXTS))
    paths = {"input": str(tmp_path / "corpus.txt"), "model_prefix": str(tmp_path / "pieces")}
    sentencepiece.SentencePieceTrainer.train(**paths, vocab_size=30, model_type="bpe", minloglevel=2)
    original = SentencePieceTokenizer(tmp_path / "pieces.model")
    original.save_pretrained("saved")
    decoder("open-llama", vocab_size=30).save_pretrained("saved")
    assert bytes(tmp_path) in Path("saved/tokenizer.model").read_bytes()
    main(["push", "saved", NAME])
    assert bytes(tmp_path) not in hub.files(NAME)["tokenizer.model"]
    assert load_pretrained(NAME)[1].encode("The 3 and  x") == original.encode("The 3 and  x")


def test_torch_files_lose_their_paths_and_keep_their_tensors(tmp_path):
    weights = torch.randn(100)
    torch.save({"config": {"nvme_path": "/mnt/ada/offload"}, "weights": weights, "raw": b"/a/b/\x00cdefg"}, "state.pt")
    scrub(tmp_path)
    state = torch.load(io.BytesIO(Path("state.pt").read_bytes()))
    assert state["config"] == {"nvme_path": "offload"} and state["raw"] == b"/a/b/\x00cdefg"
    assert state["weights"].equal(weights)


@pytest.mark.parametrize(
    ("given", "published"),
    [
        ("/home/ada/my data/a.txt", "a.txt"),
        ("~/corpora/books/", "books"),
        ("C:\\Users\\ada\\a.txt", "a.txt"),
        ("from /home/ada/a.txt and dir=/mnt/b", "from a.txt and dir=b"),
        ({"eval_/home/ada/a.txt_loss": 1}, {"eval_a.txt_loss": 1}),
        *((same, same) for same in ("ada/model", "https://example.org/a/b", "</s>", "/", {"eos_token": "/end/"})),
    ],
)
def test_what_counts_as_a_path(given, published):
    assert without_paths(given) == published


def test_mistakes_are_named_and_push_nothing(hub, model, refusal, monkeypatch):
    assert "missing: no such folder" in refusal("missing", NAME)
    assert "such as saved" in refusal(".", NAME)
    assert "cannot name a repository" in refusal("saved", "my model")
    with monkeypatch.context() as patch:
        patch.setattr("hf_pretrain.hub.repository.get_token", lambda: None)
        assert "needs a token" in refusal("saved", NAME)
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert "HF_HUB_OFFLINE" in refusal("saved", NAME)
    assert not hub.repos

    HfApi().create_repo(NAME)
    assert "exists and is public" in refusal("saved", NAME, "--private")
    Path("saved/README.md").write_text("café", encoding="cp1252")
    assert "README.md is not in UTF-8" in refusal("saved", NAME)
    Path("saved/README.md").write_text(f"Log in with {TOKEN}")
    assert "README.md holds your Hub token" in (line := refusal("saved", NAME)) and TOKEN not in line
    Path("saved/model.safetensors").write_bytes(Path("saved/model.safetensors").read_bytes()[:-9])
    assert "model.safetensors: is not whole" in refusal("saved", NAME)
    Path("saved/config.json").unlink()
    assert "has no config.json" in refusal("saved", NAME)
    assert not hub.commits(NAME) and not hub.blobs


def test_a_token_for_one_repository_is_enough(hub, model):
    HfApi().create_repo(NAME)
    hub.failures["create"] = [403, 403]
    main(["push", "saved", NAME])
    assert len(hub.commits(NAME)) == 1


@pytest.mark.parametrize("name", ["outside_adapter.safetensors", "training_weights.safetensors"])
def test_weights_that_only_resuming_needs_go_with_a_checkpoint(name, tmp_path):
    (tmp_path / name).touch()
    assert (checkpoint_files(tmp_path), model_files(tmp_path)) == ([name], [])
