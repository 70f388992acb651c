import pytest

from benchmarks import wkv as benchmark
from hf_pretrain.ops import wkv

ARGUMENTS = ["--shape", "2", "20", "8", "--repeats", "1"]


def test_reports_every_back_end(capsys):
    benchmark.main(ARGUMENTS)
    report = capsys.readouterr().out
    assert all(f"| {name} " in report for name in ("cpu", "reference", "unbind loop", "copy"))


def test_refuses_to_time_a_wrong_kernel(monkeypatch):
    def wrong(time_decay, *others, backend, **flags):
        return wkv(time_decay + 0.01 * (backend == "cpu"), *others, backend=backend, **flags)

    monkeypatch.setattr(benchmark, "wkv", wrong)
    with pytest.raises(SystemExit, match="cpu is wrong"):
        benchmark.main(ARGUMENTS)
