from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from hf_pretrain import BaichuanConfig, BaichuanForCausalLM, SentencePieceTokenizer
from hf_pretrain.cli import main
from hf_pretrain.formats import load_pretrained
from hf_pretrain.generation import ContinuationStreamer, generate_text

TRAIN = ["train-tokenizer", "corpus.txt", "--output", "model"]


@pytest.fixture(autouse=True)
def tokenizer(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("corpus.txt").write_text("the cat sat on the mat\nand ate a rat\n" * 5)
    main([*TRAIN, "--vocab_size", "290"])
    assert capsys.readouterr().out == "Wrote model (290 pieces).\n"
    return AutoTokenizer.from_pretrained("model")


@pytest.fixture
def saved_model(capsys):
    torch.manual_seed(0)
    sizes = {"vocab_size": 296, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    model = BaichuanForCausalLM(BaichuanConfig(**sizes, num_attention_heads=2, initializer_range=0.3))
    model.save_pretrained("model")
    capsys.readouterr()


def test_a_tokenizer_is_replaced_only_when_asked(tokenizer, saved_model, caplog):
    assert isinstance(tokenizer, SentencePieceTokenizer) and len(tokenizer) == 290
    with pytest.raises(SystemExit, match="2"):
        main(TRAIN)
    main([*TRAIN, "--overwrite"])
    assert f"fills only {len(load_pretrained('model')[1])} of the 32000" in caplog.text


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train-tokenizer corpus.txt", "required: --output"),
        ("train-tokenizer ./absent.txt --output new", "absent.txt"),
        ("train-tokenizer corpus.txt --output new --vocab_size 261", "Give at least"),
        ("train-tokenizer corpus.txt --output corpus.txt/new", "cannot be written"),
        ("generate model --repetition_penalty 0", "repetition_penalty must be"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(command, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and message in err
    assert {path.name for path in Path().iterdir()} == {"corpus.txt", "model"}


def test_characters_made_of_bytes_are_streamed_whole(tokenizer, capsys):
    text = "é the 中文，😀\n  the\n\né cat 😀"
    prompt, ids = tokenizer.encode("é"), tokenizer.encode(text)
    streamer = ContinuationStreamer(tokenizer, "é", prompt)
    for tokens in [prompt, *([index] for index in ids[len(prompt) :])]:
        streamer.put(torch.tensor(tokens))
    streamer.end()
    assert capsys.readouterr().out == text + "\n"


@pytest.mark.parametrize("prompt", ["", " the 中"])
def test_the_streamed_text_is_the_returned_text(saved_model, capsys, prompt):
    text = generate_text(*load_pretrained("model"), prompt, max_new_tokens=150, seed=1)
    main(["generate", "model", "--prompt", prompt, "--max_new_tokens", "150", "--seed", "1"])
    assert capsys.readouterr().out == text + "\n" and len(text) > 20


def test_a_repetition_penalty_changes_the_text(saved_model):
    model, tokenizer = load_pretrained("model")
    options = {"max_new_tokens": 60, "temperature": 0}
    assert len({generate_text(model, tokenizer, "the", **options, repetition_penalty=each) for each in (1, 9)}) == 2
