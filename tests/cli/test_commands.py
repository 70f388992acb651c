import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from tokenizers import SentencePieceBPETokenizer, Tokenizer
from transformers import GPT2Config, GPT2LMHeadModel, TokenizersBackend

from hf_pretrain import CharTokenizer, InputError, Rwkv4Config, Rwkv4ForCausalLM
from hf_pretrain.cli import main
from hf_pretrain.formats import load_pretrained
from hf_pretrain.generation import generate_text
from tests.trainers.decoders import decoder
from tests.trainers.test_columns import word_tokenizer


@pytest.fixture(autouse=True)
def saved_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    tokenizer = CharTokenizer.from_text("\n abc,.😀")
    model = Rwkv4ForCausalLM(Rwkv4Config(vocab_size=len(tokenizer), hidden_size=8, num_hidden_layers=2))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model.save_pretrained("model")
    model.save_pretrained("bare")
    tokenizer.save_pretrained("model")
    capsys.readouterr()


@pytest.fixture
def run(capsys):
    def output_of(*argv):
        main(argv)
        return capsys.readouterr().out

    return output_of


def test_every_format_generates_the_same(run):
    assert run("convert", "model", "stock", "--to", "transformers") == "Wrote stock (transformers).\n"
    assert run("convert", "stock", "trained-1.pth") == "Wrote trained-1.pth (pth).\n"
    assert run("convert", "trained-1.pth", "back") == "Wrote back (native).\n"
    options = ["--prompt", "ab", "--temperature", "0", "--max_new_tokens", "20"]
    (text,) = {run("generate", path, *options) for path in ("model", "stock", "trained-1.pth", "back")}
    assert text.startswith("ab") and len(text) == 23


@pytest.mark.parametrize("prompt", ["", "a b,", "Z"])
def test_the_streamed_text_is_the_returned_text_and_follows_the_seed(run, prompt):
    texts = [generate_text(*load_pretrained("model"), prompt, max_new_tokens=40, seed=seed) for seed in (1, 2)]
    assert run("generate", "model", "--prompt", prompt, "--max_new_tokens", "40", "--seed", "1") == texts[0] + "\n"
    assert texts[0] != texts[1]


def test_an_original_checkpoint_writes_characters_only_and_never_stops_early(run):
    run("convert", "model", "trained-1.pth")
    assert len(run("generate", "trained-1.pth", "--max_new_tokens", "200", "--top_p", "1", "--seed", "0")) == 201


def test_unknown_characters_are_named_once(run, caplog):
    assert run("generate", "model", "--prompt", "aZéZ", "--max_new_tokens", "2").startswith("aZéZ")
    assert caplog.text.count("'Z', 'é'") == 1


def test_sampling_does_not_disturb_training():
    model, tokenizer = load_pretrained("model")
    state = torch.get_rng_state()
    generate_text(model.train(), tokenizer, max_new_tokens=3, seed=0)
    assert model.training and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("prompt", ["", "one"])
def test_a_transformer_with_word_pieces_and_few_positions(run, caplog, prompt):
    pieces = SentencePieceBPETokenizer()
    pieces.train_from_iterator(["one two"] * 9, special_tokens=["<unk>", "</s>"], show_progress=False)
    tokenizer = TokenizersBackend(tokenizer_object=Tokenizer.from_str(pieces.to_str()), eos_token="</s>")
    sizes = {"vocab_size": len(tokenizer), "n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 4}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)).save_pretrained("gpt")
    tokenizer.save_pretrained("gpt")
    model, tokenizer = load_pretrained("gpt")
    text = generate_text(model, tokenizer, prompt, temperature=0)
    assert run("generate", "gpt", "--prompt", prompt, "--temperature", "0") == text + "\n"
    assert "will write at most 3" in caplog.text


def test_a_chat_goes_through_the_template_and_ends_with_the_assistants_turn(run):
    tokenizer = word_tokenizer(extra_special_tokens=["w9"])
    turns = "{% for turn in messages %}{{ 'w3' if turn.role == 'user' else 'w4' }} {{ turn.content }} w9 {% endfor %}"
    tokenizer.chat_template = turns + "{% if add_generation_prompt %}w4{% endif %}"
    model = decoder("gpt2", eos_token_id=2)
    chat = torch.tensor([[1, 3, 5, 6, 9, 4, 7, 8, 9, 5, 5]])  # It goes on after the end of the turn, which is no EOS.
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        model(chat, attention_mask=torch.ones_like(chat), labels=chat).loss.backward()
        optimizer.step()
    model.save_pretrained("chat")
    tokenizer.save_pretrained("chat")

    read = []
    model.transformer.wte.register_forward_pre_hook(lambda _, inputs: read.extend(inputs[0][0].tolist()))
    reply = generate_text(model, tokenizer, "w5 w6", max_new_tokens=5, temperature=0, chat=True)
    assert reply.split() == ["w7", "w8"] and read == chat[0, :8].tolist()
    assert run("generate", "chat", "--chat", "--prompt", "w5 w6", "--temperature", "0") == reply + "\n"
    with pytest.raises(InputError, match="needs the user's message"):
        generate_text(model, tokenizer, chat=True)


def test_doctor(run):
    rows = dict(line.split(maxsplit=1) for line in run("doctor").splitlines())
    assert rows["torch"].startswith(torch.__version__.split("+")[0])
    assert rows["cpu"].endswith("WKV back end: cpu")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: command"),
        ("generate ./nowhere", "no such file or folder"),
        ("generate bare", "has no tokenizer"),
        ("generate model --temp 1", "unknown argument --temp. Did you mean --temperature?"),
        ("generate model --max-new-tokens=1", "Did you mean --max_new_tokens?"),
        ("generate model --top_p 2", "top_p must be"),
        ("generate model --temperature nan", "temperature must be"),
        ("generate model --max_new_tokens 0", "max_new_tokens must be"),
        ("generate model --chat --prompt a", "has no chat template"),
        ("generate model --device abacus", "no such device"),
        ("generate model --prompt \udcff", "not valid text"),
        ("convert model bare", "already exists"),
        ("convert model bare/config.json --overwrite", "is not a folder"),
        ("convert model bare/config.json/out", "cannot be written"),
        ("convert model out --to gguf", "invalid choice"),
    ],
    ids=ascii,
)
def test_a_mistake_is_one_line_and_status_2(command, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and message in err


def test_a_tuned_prompt_generates_through_peft_and_is_not_converted(run, capsys):
    tokenizer = CharTokenizer.from_pretrained("model")
    config = GPT2Config(vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=2, initializer_range=0.5)
    GPT2LMHeadModel(config).save_pretrained("base")
    tokenizer.save_pretrained("base")
    tuning = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    adapted = get_peft_model(GPT2LMHeadModel.from_pretrained("base"), tuning)
    adapted.save_pretrained("tuned")

    options = ["--prompt", "ab", "--temperature", "0", "--max_new_tokens", "12"]
    expected = generate_text(adapted, tokenizer, "ab", max_new_tokens=12, temperature=0)
    assert run("generate", "tuned", *options) == f"{expected}\n" != run("generate", "base", *options)
    with pytest.raises(SystemExit, match="2"):
        main(["convert", "tuned", "merged"])
    assert "adds virtual tokens" in capsys.readouterr().err
