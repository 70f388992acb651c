import pytest

from hf_pretrain import InputError
from hf_pretrain.files.settings import read_settings

MERGING = """\
train: &train
  steps: 2
  <<: [{steps: 1, rate: 1e-3}, {rate: 5, seed: 010}]
eval: *train
nested: {<<: *train, seed: 7}
<<: {name: merged}
"""


def test_merge_keys_give_defaults_that_own_keys_override(tmp_path):
    (tmp_path / "a.yaml").write_text(MERGING)
    settings = read_settings(tmp_path / "a.yaml", sections=["train", "eval"])
    section = {"steps": 2, "rate": 1e-3, "seed": 8}
    expected = {f"{prefix}.{name}": value for prefix in ("train", "eval") for name, value in section.items()}
    expected |= {"nested": section | {"seed": 7}, "name": "merged"}
    assert {name: setting.value for name, setting in settings.items()} == expected
    assert (settings["eval.seed"].written, settings["eval.seed"].place[-6:]) == ("010", "line 3")


@pytest.mark.parametrize(("text", "message"), [("<<: 5", "not valid YAML"), ("<<: {a: 1}\na: 2\na: 3", "set twice")])
def test_mistakes_beside_a_merge_key_are_still_named(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_settings(tmp_path / "a.yaml")
