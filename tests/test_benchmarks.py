import json
import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import RwkvConfig, RwkvForCausalLM

import hf_pretrain.ops
from benchmarks.__main__ import main
from benchmarks.comparisons import NAMES, llama, rwkv, rwkv7
from benchmarks.harness import race
from benchmarks.harness.matmuls import LIMIT
from benchmarks.harness.results import Results
from benchmarks.harness.settings import Settings
from benchmarks.harness.training import OURS
from benchmarks.harness.turns import Measurement


def test_a_run_rewrites_its_own_table_and_outlives_a_failure(tmp_path, monkeypatch, capsys):
    """The failure is a wrong kernel, which is refused before it is timed."""
    right = hf_pretrain.ops.wkv

    def wrong(time_decay, *others, backend, **flags):
        return right(time_decay + 0.01 * (backend == "cpu"), *others, backend=backend, **flags)

    monkeypatch.setattr(hf_pretrain.ops, "wkv", wrong)
    monkeypatch.setattr(rwkv, "plain_and_compiled", dict)
    monkeypatch.setattr(race, "onednn_is_used", lambda settings: False)
    monkeypatch.setenv("HF_PRETRAIN_SHARED", str(tmp_path / "absent"))
    assert all(map(Results(tmp_path).has_place_for, NAMES))
    page = tmp_path / "performance.md"
    before = page.read_text().replace("<!-- bench: wkv -->\n", "<!-- bench: wkv -->\nAn older table.\n")
    page.write_text(before)

    assert main(["wkv", "rwkv", "--quick", "--output", str(tmp_path)]) == 1

    assert "cpu is wrong" in capsys.readouterr().err
    table = re.search(r"<!-- bench: rwkv -->\n(.*?)<!-- /bench -->", page.read_text(), re.DOTALL)[1]
    assert page.read_text().replace(table, "") == before
    sides = json.loads((tmp_path / "performance.json").read_text())["comparisons"]["rwkv"]["sides"]
    (ours,), (stock,), (limit,) = (side["seconds"] for side in sides.values())
    speed, over_limit = map(float, re.findall(r"\*\*([\d.]+)", table))
    assert speed == pytest.approx(stock / ours, abs=0.06, rel=0.002)
    assert over_limit == pytest.approx(ours / limit, abs=0.006, rel=0.002)
    assert "stand-ins" in table

    chart = tmp_path / "speed.svg"
    drawn = chart.read_bytes()
    chart.unlink()
    assert main(["--redraw", "--output", str(tmp_path)]) == 0
    assert chart.read_bytes() == drawn


def test_the_peer_is_the_fastest_stock_set_up_and_onednn_has_a_table_of_its_own(tmp_path, monkeypatch):
    def take_turns(sides, settings, **_):
        results = {}
        for name, side in sides.items():
            results[name] = Measurement(added_bytes=2**20, notes={"operations": 1e9})
            with torch.backends.mkldnn.flags(enabled=True, allow_tf32=None):
                side(results[name])
        return results

    def taking(seconds, with_onednn=None):
        return lambda laps: laps.seconds.append(
            with_onednn if with_onednn and torch.backends.mkldnn.enabled else seconds
        )

    monkeypatch.setattr(race, "take_turns", take_turns)
    monkeypatch.setattr(race, "onednn_is_used", lambda settings: True)
    sides = {OURS: taking(4, 2), "plain": taking(9), "compiled": taking(6), "third": taking(7), LIMIT: taking(3.2, 1)}

    _, peer, (table, slower, _, onednn) = race.race(sides, Settings(tmp_path), seconds=0)

    assert peer == "compiled" and "plain, 9.00 s" in slower and "plain" not in table
    assert [re.findall(r"\*\*([\d.]+)", each) for each in (table, onednn)] == [["1.5", "1.25"], ["3.0", "2.00"]]


def counted_operations(model, shape):
    """Those of the linear layers."""
    tokens = torch.zeros(shape, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(tokens, labels=tokens).loss.backward()
    return sum(counter.get_flop_counts()["Global"].get(each, 0) for each in (torch.ops.aten.mm, torch.ops.aten.addmm))


def test_the_limits_count_the_matmuls_that_pytorch_does():
    model = RwkvForCausalLM(RwkvConfig(vocab_size=rwkv.VOCAB, hidden_size=8, num_hidden_layers=2))
    listed = sum(matmul.operations for matmul in rwkv.matmuls(rwkv.Sizes(2, 8, 5)))
    assert listed == counted_operations(model, (rwkv.BATCH, 5))

    config = hf_pretrain.Rwkv7Config(
        vocab_size=rwkv.VOCAB, hidden_size=8, num_hidden_layers=2, head_dim=4, **rwkv7.RANKS
    )
    listed = sum(matmul.operations for matmul in rwkv7.matmuls(rwkv.Sizes(2, 8, 5)))
    assert listed == counted_operations(hf_pretrain.Rwkv7ForCausalLM(config), (rwkv.BATCH, 5))

    sizes = llama.Sizes(2, 8, 12, 50, (3, 4))
    listed = sum(matmul.operations for matmul in llama.matmuls(sizes) if matmul.batch == 1)
    unlabelled = 3 * 2 * len(sizes.lengths) * sizes.width * sizes.vocab
    assert listed == counted_operations(llama.llama(sizes), (1, sizes.row)) - unlabelled
