import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from hf_pretrain import WorldTokenizer
from hf_pretrain.cli import main
from hf_pretrain.formats import load_pretrained
from hf_pretrain.formats.sentencepiece_training import train_sentencepiece
from hf_pretrain.models.tokenization_world import write_vocabulary
from hf_pretrain.recipes import pretrain_baichuan, pretrain_open_llama, pretrain_rwkv
from tests.hub.runs import TEXTS, tokenizer, trainer_for
from tests.trainers.decoders import decoder

TEXT = "The 3 and  4 <eos> é"


def save_in_every_way():
    """The folders and Hub names, and those of them that have a card."""
    pieces = train_sentencepiece([row["text"] for row in TEXTS], 290)
    write_vocabulary([*(bytes([byte]) for byte in range(256)), b"The", "é".encode()], Path("world.txt"))
    for name, words in {
        "rwkv-options": tokenizer(),
        "rwkv7": WorldTokenizer("world.txt"),
        **dict.fromkeys(["baichuan2-13b", "open-llama"], pieces),
    }.items():
        decoder(name, vocab_size=len(words)).save_pretrained(f"plain-{name}")
        words.save_pretrained(f"plain-{name}")
    model = decoder("baichuan-7b", vocab_size=len(pieces))
    model.push_to_hub("ada/stock-push")
    pieces.push_to_hub("ada/stock-push")
    trainer_for("trainer", max_steps=1, hub_model_id="ada/mid-run").train()

    Path("text.txt").write_text("\n".join(row["text"] for row in TEXTS))
    small = "--data text.txt --hidden_size 16 --max_length 32 --max_steps 2 --eval_strategy no --save_strategy no"
    decoders = f"{small} --intermediate_size 24 --tokenizer_path plain-open-llama"
    pretrain_rwkv.main(f"{small} --output_dir rwkv".split())
    pretrain_baichuan.main(f"{decoders} --output_dir baichuan".split())
    pretrain_open_llama.main(f"{decoders} --output_dir lora --use_lora --push_to_hub".split())

    main(["convert", "rwkv", "rwkv.pth", "--to", "pth"])
    main(["convert", "rwkv.pth", "from-pth"])
    main(["convert", "plain-open-llama", "converted"])
    for source in ("rwkv", "baichuan"):
        main(["convert", source, f"stock-{source}", "--to", "transformers"])
        assert "auto_map" not in json.loads(Path(f"stock-{source}/config.json").read_text())

    with_cards = ["rwkv", "baichuan", "ada/mid-run", "ada/lora"]
    others = ["trainer/checkpoint-1", "from-pth", "converted", "ada/stock-push", *map(str, Path().glob("plain-*"))]
    return [*with_cards, *others], with_cards


def test_every_saved_model_loads_with_its_tokenizer_and_gives_the_same_logits(hub, tmp_path):
    names, with_cards = save_in_every_way()
    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "home")}
    subprocess.run([sys.executable, Path(__file__).with_name("stranger.py"), TEXT, *names], env=environment, check=True)

    results = torch.load("results.pt")
    for name in names:
        model, words = load_pretrained(name)
        ids, decoded, logits = results[name]["outputs"]
        assert ids[0].tolist() == words.encode(TEXT) and decoded == words.decode(ids[0]), name
        torch.testing.assert_close(logits, model(ids).logits, atol=1e-5, rtol=0)
    assert all(results[name]["has_card"] for name in with_cards)
