"""A family that is defined outside the package is loaded, converted and split by registering itself."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, GPT2Config, PreTrainedConfig, PreTrainedModel

from hf_pretrain import InputError, Rwkv4Config, Rwkv4ForCausalLM
from hf_pretrain.cli import main
from hf_pretrain.formats import Exporter, ModelFamily, PthReader, load_pretrained, register_family
from hf_pretrain.formats.families import FAMILIES, STOCK, family_of, plan_tensor_parallelism, uses_every_weight


class ToyConfig(PreTrainedConfig):
    model_type = "toy-bigram"
    vocab_size: int = 5
    num_attention_heads: int = 2


class ToyForCausalLM(PreTrainedModel):
    config_class = ToyConfig

    def __init__(self, config):
        super().__init__(config)
        self.table = nn.Embedding(config.vocab_size, config.vocab_size)
        self.post_init()


def read_toy(path, tensors, dtype):
    model = ToyForCausalLM(ToyConfig(vocab_size=len(tensors["bigrams"])))
    model.load_state_dict({"table.weight": tensors["bigrams"]})
    return model.to(dtype).eval(), None


TOY = ModelFamily(
    config_class=ToyConfig,
    causal_lm_class=ToyForCausalLM,
    pth_reader=PthReader(lambda tensors: "bigrams" in tensors, read_toy, "Or give a table of bigrams."),
    exporters={
        "pth": Exporter(lambda model, tokenizer, path: torch.save({"bigrams": model.table.weight.data}, path)),
        "text": Exporter(
            lambda model, tokenizer, folder: (folder / "size.txt").write_text(str(model.config.vocab_size)),
            lambda config, tokenizer: "it is too large" if config.vocab_size > 5 else None,
        ),
    },
    tensor_parallel_plan=lambda config: [{"patterns": ["table"]}],
)


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    register_family(TOY)
    model = ToyForCausalLM(ToyConfig())
    model.save_pretrained("toy")
    yield model
    del FAMILIES[ToyConfig.model_type]


def test_a_round_trip_through_its_own_pth(toy):
    main(["convert", "toy", "toy.pth"])
    main(["convert", "toy.pth", "back"])
    assert_close(AutoModelForCausalLM.from_pretrained("back").state_dict(), toy.state_dict())


def test_its_exporters_decide_what_can_be_written(toy, tmp_path, capsys):
    main(["convert", "toy", "out", "--to", "text"])
    assert (tmp_path / "out/size.txt").read_text() == "5"
    ToyForCausalLM(ToyConfig(vocab_size=6)).save_pretrained("large")
    for to, reason in [("text", "it is too large"), ("transformers", "this is a toy-bigram model")]:
        with pytest.raises(SystemExit):
            main(["convert", "large", "refused", "--to", to])
        assert reason in capsys.readouterr().err


def test_a_pth_that_no_family_recognizes(toy):
    torch.save({"emb.weight": torch.ones(2, 2), "blocks.0.ffn.x_k": torch.ones(2)}, "other.pth")
    with pytest.raises(InputError, match=r"other\.pth: is not a checkpoint of a known.*RWKV-4.*table of bigrams"):
        load_pretrained("other.pth")


def test_its_tensor_parallel_plan_is_used(toy):
    section = {"autotp_size": 2}
    plan_tensor_parallelism(toy, section)
    assert section["partition_config"]["layer_specs"] == [{"patterns": ["table"]}]


def test_subclasses_keep_their_family_and_other_models_have_none(toy):
    assert family_of(toy) is family_of(type("Child", (ToyConfig,), {"model_type": "child"})()) is TOY
    assert family_of(GPT2Config()) is family_of(nn.Linear(1, 1)) is STOCK
    config = Rwkv4Config(vocab_size=4, hidden_size=4, num_hidden_layers=1)
    assert uses_every_weight(Rwkv4ForCausalLM(config))
    assert not uses_every_weight(type("WithSpareHead", (Rwkv4ForCausalLM,), {})(config))
