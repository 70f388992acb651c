import json
import pickle

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from hf_pretrain import InputError
from hf_pretrain.formats import load_pretrained
from hf_pretrain.formats.conversion import convert

CHARACTERS = '\n "ab中😀'
VOCAB = dict(enumerate(CHARACTERS))


def original_tensors(ffn_pre=False, head_qk=0):
    """A state dict in the original layout, spelt out apart from the code under test."""
    torch.manual_seed(0)
    mix, square = (1, 1, 8), (8, 8)
    ffn = {"time_mix_k": mix, "time_mix_r": mix, "key.weight": (32, 8), "value.weight": (8, 32)}
    ffn["receptance.weight"] = square
    att = {"time_decay": 8, "time_first": 8, "time_mix_k": mix, "time_mix_v": mix, "time_mix_r": mix}
    att |= {f"{name}.weight": square for name in ("key", "value", "receptance", "output")}
    parts = {"blocks.0.ffnPre": ffn} if ffn_pre else {"blocks.0.att": att}
    parts |= {"blocks.0.ffn": ffn, "blocks.1.att": att, "blocks.1.ffn": ffn}
    for norm in ("blocks.0.ln0", "blocks.0.ln1", "blocks.0.ln2", "blocks.1.ln1", "blocks.1.ln2", "ln_out"):
        parts[norm] = {"weight": 8, "bias": 8}
    parts["emb"] = parts["head"] = {"weight": (len(CHARACTERS), 8)}
    if head_qk:
        parts["head_q"] = parts["head_k"] = {"weight": (head_qk, 8)}
    tensors = {f"{part}.{name}": torch.randn(shape) for part, shapes in parts.items() for name, shape in shapes.items()}
    return tensors | ({"copy_mask": torch.ones(6, 6).tril()} if head_qk else {})


@pytest.fixture
def pth(tmp_path):
    torch.save(original_tensors(), tmp_path / "trained-1.pth")
    (tmp_path / "vocab.json").write_text(json.dumps(VOCAB, ensure_ascii=False), encoding="utf-16")
    return tmp_path / "trained-1.pth"


def assert_round_trip(pth, tmp_path):
    native = convert(str(pth), tmp_path / "native", "native")
    back = convert(str(native), tmp_path / "back" / "model.pth", "pth")
    assert_close(dict(torch.load(back)), dict(torch.load(pth)), rtol=0, atol=0)
    assert back.with_name("vocab.json").read_bytes() == pth.with_name("vocab.json").read_bytes()
    return native


@pytest.mark.parametrize("case", ["plain", "ffnpre", "headqk", "ffnpre-headqk"])
def test_reference_checkpoints(shared, case, tmp_path):
    folder = shared / "reference" / f"rwkv4-{case}"
    expected = load_file(folder / "expected.safetensors")
    native = assert_round_trip(folder / "trained-1.pth", tmp_path)
    for model in load_pretrained(folder / "trained-1.pth")[0], AutoModelForCausalLM.from_pretrained(native):
        assert_close(model(expected["input_ids"]).logits, expected["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"ffn_pre": True, "head_qk": 4}])
def test_round_trip_is_exact(pth, options, dtype, tmp_path):
    torch.save({key: tensor.to(dtype) for key, tensor in original_tensors(**options).items()}, pth)
    assert_round_trip(pth, tmp_path)
    assert load_pretrained(pth)[0].dtype == torch.float32


def test_views_of_one_buffer_convert(pth, tmp_path):
    tensors = original_tensors()
    views = torch.cat([tensor.flatten() for tensor in tensors.values()]).split([t.numel() for t in tensors.values()])
    torch.save({key: view.view_as(tensors[key]) for key, view in zip(tensors, views, strict=True)}, pth)
    assert_round_trip(pth, tmp_path)


def test_sizes_come_from_shapes_and_a_guess_is_said_once(pth, caplog):
    load_pretrained(pth)
    load_pretrained(pth.parent)
    assert caplog.text.count("context length") == 1
    caplog.clear()
    torch.save(original_tensors(ffn_pre=True, head_qk=4), pth)
    config = load_pretrained(pth)[0].config
    assert (config.hidden_size, config.num_hidden_layers, config.context_length) == (8, 2, 6)
    assert (config.head_qk_dim, config.ffn_pre) == (4, True)
    assert not caplog.text


@pytest.mark.parametrize("head_qk", [0, 4])
def test_special_tokens_are_usable_after_import(pth, head_qk):
    torch.save(original_tensors(head_qk=head_qk), pth)
    model, tokenizer = load_pretrained(pth)
    batch = tokenizer(["a", "b?a中"], padding=True, padding_side="left", return_tensors="pt")
    assert model.generate(**batch, max_new_tokens=4)[:, 4:].max() < len(CHARACTERS)
    assert_close(*model(tokenizer(["a?b", "a b"], return_tensors="pt").input_ids).logits)
    model.resize_token_embeddings(len(tokenizer))
    ids = torch.tensor([[3, tokenizer.unk_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id]])
    model.train()(ids, labels=ids).loss.backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert model.get_input_embeddings().weight.grad[tokenizer.unk_token_id].any()


def test_stand_ins_survive_a_trip_through_stock_rwkv(pth, tmp_path):
    (tmp_path / "stock").mkdir()
    (tmp_path / "stock/chat_template.jinja").write_text("of the replaced model")
    model, tokenizer = load_pretrained(convert(str(pth), tmp_path / "stock", "transformers", overwrite=True))
    assert_close(*model(tokenizer(["a?b", "a b"], return_tensors="pt").input_ids).logits)
    assert tokenizer.chat_template is None


def test_another_checkpoints_vocabulary_is_never_replaced(pth, save_native):
    before = pth.with_name("vocab.json").read_bytes()
    with pytest.raises(InputError, match=r"trained-1\.pth needs it"):
        convert(str(save_native()), pth.with_name("trained-2.pth"), "pth", overwrite=True)
    assert pth.with_name("vocab.json").read_bytes() == before


def test_a_native_model_keeps_its_characters_logits(save_native, tmp_path):
    native = save_native(head_qk_dim=4)
    model, tokenizer = load_pretrained(native)
    again, same = load_pretrained(convert(str(native), tmp_path / "original", "pth"))
    ids = torch.arange(len(tokenizer.characters))[None]
    assert same.characters == tokenizer.characters
    assert_close(again(ids).logits, model(ids).logits[..., :-3])


def test_without_vocab_json_there_is_no_tokenizer(pth, caplog):
    pth.with_name("vocab.json").unlink()
    model, tokenizer = load_pretrained(pth)
    assert tokenizer is None and model.config.vocab_size == len(CHARACTERS)
    assert "no vocab.json" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("escaped", [False, True])
def test_vocab_json_as_editors_save_it(pth, encoding, escaped):
    text = json.dumps(dict(reversed(VOCAB.items())), ensure_ascii=escaped, indent=2) + "\n"
    pth.with_name("vocab.json").write_text(text, encoding=encoding, newline="\r\n")
    assert load_pretrained(pth)[1].characters == CHARACTERS


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "not JSON"),
        (b'{"0": "a", ', "line 1, column 12"),
        (b'{"0": "\xe9"}', "Save the whole file as UTF-8"),
        (b'{"a": 0}', "does not map ids to characters"),
        (b'["a"]', "does not map ids to characters"),
        (b'{"0": "a", "0": "b"}', "none with id 1"),
        (b'{"0": "a", "1": "a"}', "twice"),
        (b'{"0": "ab"}', "'ab' is not a single"),
        (b'{"0": "a"}', "has 1 character, but trained-1.pth was trained on 7"),
    ],
)
def test_bad_vocab_json(pth, contents, message):
    pth.with_name("vocab.json").write_bytes(contents)
    with pytest.raises(InputError, match=rf"vocab\.json.*{message}"):
        load_pretrained(pth)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blocks.1.att.time_first": None}, "lacks key blocks.1.att.time_first"),
        ({"emb.weight": None}, "lacks the emb.weight"),
        ({"blocks.0.att.gate.weight": torch.ones(8, 8)}, "unexpected key blocks.0.att.gate.weight"),
        ({"ln_out.bias": torch.ones(9)}, r"ln_out.bias with shape \(9,\), not \(8,\)"),
        ({"epoch": 3}, "other than named tensors"),
    ],
)
def test_foreign_tensors(pth, changes, message):
    torch.save({key: value for key, value in (original_tensors() | changes).items() if value is not None}, pth)
    with pytest.raises(InputError, match=rf"trained-1\.pth: .*{message}"):
        load_pretrained(pth)


def test_split_accents_are_joined_and_whole_characters_are_kept(pth):
    pth.with_name("vocab.json").write_text(json.dumps(VOCAB | {0: "e\u0301", 1: "\u212b"}))
    assert load_pretrained(pth)[1].characters[:2] == "\xe9\u212b"


def test_damaged_and_foreign_files(pth):
    whole = pth.read_bytes()
    for contents in whole[: len(whole) // 2], b"", b"some text", pickle.dumps(json.JSONDecoder):
        pth.write_bytes(contents)
        with pytest.raises(InputError, match=r"trained-1\.pth: is cut short, or is not"):
            load_pretrained(pth)
