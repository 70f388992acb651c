from pathlib import Path

from hf_pretrain.files.checksums import json_digest


def test_digests_are_those_that_caches_and_checkpoints_have_stored():
    """The values are sha256sum's, of the JSON with its keys sorted and as they are."""
    value = {"b": [1, "é"], "a": Path("data")}
    assert json_digest(value) == "dd2d3de823856d26"
    assert json_digest(value, 32, sort_keys=False) == "56e72a22bc89005af5779a9b2f035cde"
