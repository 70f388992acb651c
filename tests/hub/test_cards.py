import re
from pathlib import Path

import pytest
from huggingface_hub import HfApi, ModelCard
from markdown_it import MarkdownIt

from hf_pretrain import InputError
from hf_pretrain.cli import main
from hf_pretrain.hub.card import as_text
from tests.hub.runs import NAME, assert_same_logits, follow_the_card, snippet_in, trainer_for

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
AWKWARD = [
    "<script>alert(1)</script> &amp; <b>",
    "a | b \\| c",
    "[link](https://example.org) ![x](y) <https://example.org>",
    "`code` ``` **bold** _it_ ~~gone~~ snake_case $x$ #",
    "one\n---\nlicense: mit\n```\n# two",
    "从前 café: 'a' \"b\"",
]


def rows_of(card):
    return dict(re.findall(r"(?m)^\| (.+?) \| (.+) \|$", card))


def test_the_card_tells_the_run(hub, tmp_path):
    trainer = trainer_for(tmp_path, hub_strategy="end", eval_strategy="steps", eval_steps=2)
    trainer.create_model_card(license="apache-2.0", language="en")
    trainer.train()
    trainer.push_to_hub(tags="sums", dataset_tags=["ada/sums"], finetuned_from="ada/base")
    text = hub.files(NAME)["README.md"].decode()

    assert ModelCard(text).data.to_dict() == {
        "language": ["en"],
        "license": "apache-2.0",
        "tags": ["hf_pretrain", "sums", "custom_code"],
        "datasets": ["ada/sums"],
        "base_model": "ada/base",
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
    }
    last = {name: value for entry in trainer.state.log_history for name, value in entry.items()}
    expected = {"Dataset": "ada/sums", "Training examples": "40", "Steps": "3 of 3", "learning_rate": "0.01"}
    expected |= {"Tokens seen": str(trainer.state.num_input_tokens_seen), "max_length": "32"}
    expected |= {name: f"{last[name]:.5g}" for name in ("loss", "eval_loss", "eval_perplexity")}
    assert expected.items() <= rows_of(text).items()
    assert f"{trainer.model.num_parameters():,} parameters" in text
    assert "](training_curves.png)" in text and "training_curves.png" in hub.files(NAME)

    main(["push", str(tmp_path), "ada/copy"])
    assert hub.files("ada/copy")["README.md"].decode().splitlines()[:-1] == [
        line.replace(f'"{NAME}"', '"ada/copy"') for line in text.splitlines()[:-1]
    ]
    local = {}
    exec(snippet_in(Path("README.md").read_bytes()), local)
    assert_same_logits(local["model"], trainer.model)


@pytest.mark.parametrize("text", AWKWARD)
def test_text_is_shown_as_it_was_given(text):
    tokens = MARKDOWN.parse(f"# {as_text(text)}\n\n| |\n|---|\n| {as_text(text)} |")
    title, _, cell = [token.children for token in tokens if token.type == "inline"]
    for shown in (title, cell):
        assert [(part.type, part.content) for part in shown] == [("text", " ".join(text.split()))]


def test_no_text_of_a_users_changes_the_cards_structure(hub, tmp_path):
    def structure(text):
        trainer = trainer_for(tmp_path)
        trainer.push_to_hub(model_name=text, tags=[text], dataset=text, dataset_args=text, license=text)
        card = ModelCard(hub.files(NAME)["README.md"].decode())
        assert card.data.license == card.data.tags[1] == " ".join(text.split())
        tokens = MARKDOWN.parse(card.text)
        return list(card.data.to_dict()), [part.type for token in tokens for part in token.children or [token]]

    assert structure(" ".join(AWKWARD)) == structure("plain")
    follow_the_card(hub)


def test_a_card_that_a_person_edited_stays(hub, tmp_path, caplog):
    trainer = trainer_for(tmp_path / "run")
    trainer.push_to_hub()
    edited = hub.files(NAME)["README.md"].replace(b"## Use", b"Good at sums.\n\n## Use")
    HfApi().upload_file(path_or_fileobj=edited, path_in_repo="README.md", repo_id=NAME)
    trainer.push_to_hub()
    assert hub.files(NAME)["README.md"] == edited and "edited by hand" in caplog.text

    Path("run/README.md").write_text(f"Mine, from {tmp_path}/books.txt", encoding="utf-16")
    trainer.push_to_hub()
    assert hub.files(NAME)["README.md"] == b"Mine, from books.txt"
    assert Path("run/README.md").read_text(encoding="utf-16") == f"Mine, from {tmp_path}/books.txt"


def test_a_card_with_no_words_of_a_persons_is_replaced_and_its_licence_kept(hub, tmp_path):
    trainer = trainer_for(tmp_path)
    HfApi().upload_file(path_or_fileobj=b"---\nlicense: mit\n---\n", path_in_repo="README.md", repo_id=NAME)
    trainer.push_to_hub()
    trainer.push_to_hub()
    assert ModelCard.load(NAME).data.license == "mit" and b"## Use\n" in hub.files(NAME)["README.md"]

    trainer.model.push_to_hub("ada/stock")
    main(["push", ".", "ada/stock"])
    assert b"More Information Needed" not in hub.files("ada/stock")["README.md"]


@pytest.mark.parametrize("card", [b"---\n: [\n---\n", b"---\n- a list\n---\n", "Mine".encode("utf-16"), b"caf\xe9"])
def test_a_card_that_cannot_be_read_is_a_persons(tmp_path, card):
    Path("README.md").write_bytes(card)
    trainer_for(tmp_path, push_to_hub=False).create_model_card()
    assert Path("README.md").read_bytes() == card


def test_new_line_ends_are_no_edit(hub, tmp_path):
    trainer = trainer_for(tmp_path)
    trainer.push_to_hub()
    Path("README.md").write_bytes(b"\xef\xbb\xbf" + Path("README.md").read_bytes().replace(b"\n", b"\r\n"))
    trainer.push_to_hub(license="mit")
    assert b"license: mit" in hub.files(NAME)["README.md"]


def test_a_misspelt_field_is_named(tmp_path):
    with pytest.raises(InputError, match=r"no licence\. Did you mean license"):
        trainer_for(tmp_path).push_to_hub(licence="mit")
