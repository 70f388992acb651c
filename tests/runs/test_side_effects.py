"""A recipe's helpers leave its options alone, and the released ones still write into them."""

import copy
from types import SimpleNamespace

from transformers import TrainingArguments

from hf_pretrain import CharTokenizer
from hf_pretrain.runs import fit_max_length, load_model_and_tokenizer, starting_point
from hf_pretrain.runs.legacy import side_effects
from hf_pretrain.runs.text import DecoderOptions, load_documents

TOKENIZER = CharTokenizer.from_text("abc")


def test_only_the_released_helper_lowers_max_length(monkeypatch):
    model = SimpleNamespace(config=SimpleNamespace(max_position_embeddings=16, vocab_size=len(TOKENIZER)))
    monkeypatch.setattr(starting_point, "load_pretrained", lambda name: (model, TOKENIZER))
    options = DecoderOptions(model_name_or_path="saved")
    load_model_and_tokenizer(options, None)
    assert (fit_max_length(options, model), options.max_length) == (16, 256)
    chosen = copy.copy(options)
    chosen.chosen = frozenset({"max_length"})
    assert fit_max_length(chosen, model) == 256
    side_effects.load_starting_point(options, None)
    assert options.max_length == 16


def test_only_the_released_helper_turns_evaluation_off(tmp_path):
    (tmp_path / "short.txt").write_text("abc\ncab\n")
    options = DecoderOptions(data=[str(tmp_path / "short.txt")])
    args = TrainingArguments(str(tmp_path / "run"), eval_strategy="steps", eval_on_start=True, use_cpu=True)
    assert load_documents(options, args, TOKENIZER).held_out is None
    assert (args.eval_strategy, args.eval_on_start) == ("steps", True)
    side_effects.load_text(options, args, TOKENIZER)
    assert (args.eval_strategy, args.eval_on_start) == ("no", False)
