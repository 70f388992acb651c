import configparser
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_package_is_listed_for_the_wheel():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    folders = {path.parent.relative_to(ROOT) for path in (ROOT / "hf_pretrain").rglob("*.py")}
    expected = {".".join(folder.parts) for folder in folders} | {"hf_pretrain.recipes", "hf_pretrain.ds_configs"}
    assert set(setup["options"]["packages"].split()) == expected
