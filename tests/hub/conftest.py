import pytest

from tests.mock_hub import TOKEN


@pytest.fixture(autouse=True)
def nothing_private_is_uploaded(hub, tmp_path, monkeypatch):
    """Holds for every test here."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hf_pretrain.trainers.callbacks.curves.plot_log", lambda *args: args[1].write_bytes(b"picture"))
    monkeypatch.setattr("hf_pretrain.runs.run._SAMPLE_TOKENS", 2)
    yield
    for name, data in hub.everything_received():
        assert TOKEN.encode() not in data, name
        assert str(tmp_path.parent).encode() not in data, name
        assert not name.endswith(("training_args.bin", ".arrow")), name
    assert not list(tmp_path.rglob(".pushing-*"))
