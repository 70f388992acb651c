"""The checks of `make test-models`, on types that differ in kind."""

import os
import time

import pytest

from tests.every_model import checks, sweep
from tests.every_model.table import MARKER, path_of, write_table

PER_DOCUMENT, OWN, SEPARATE = "per document", "its own", "separate batches"
KINDS = {
    "gpt2": (PER_DOCUMENT, "fused"),  # Learned positions, which padding on the left would move.
    "gpt_neox": (PER_DOCUMENT, "fused"),  # Saves its head under another name.
    "qwen3_moe": (PER_DOCUMENT, "fused"),  # A router loss, and experts that are saved one by one.
    "deepseek_v3": (PER_DOCUMENT, "fused"),  # Latent attention.
    "gemma3": (PER_DOCUMENT, "fused"),  # A text model inside a multimodal one.
    "gemma3n_text": (PER_DOCUMENT, "fused"),  # An infinite derivative at the padding's embedding.
    "gemma4_text": (PER_DOCUMENT, "fused"),  # Head sizes that differ between layers.
    "bert": (PER_DOCUMENT, "fused"),  # An encoder that is told to be a decoder.
    "gpt_oss": (OWN, "fused"),  # Attention sinks, with a router loss.
    "git": (OWN, "full logits"),  # A loss and a cache that expect an image.
    "llama4_text": (SEPARATE, "fused"),  # Chunks, and a temperature that follows the place in the row.
    "doge": (SEPARATE, "fused"),  # Keeps only the best keys.
    "kolibri1_1": (SEPARATE, "fused"),  # Takes any padding to be on the left.
    "roberta": (SEPARATE, "fused"),  # Positions that do not start at 0.
    "bart": (SEPARATE, "full logits"),  # A loss that does not shift.
    "rwkv": (SEPARATE, "fused"),  # Rescales its weights for evaluation.
    "bamba": (SEPARATE, "fused"),  # A z-loss that covers the padding.
    "jamba": (SEPARATE, "fused"),  # A recurrence, with a router loss.
}
REFUSED = {"cpmant": "is not causal", "gemma4_assistant": "cannot run on a batch of token ids"}


@pytest.mark.parametrize("model_type", KINDS)
def test_a_type_keeps_every_promise_on_its_path(model_type):
    result = sweep.check_type(model_type)
    assert (result.not_built, result.refused, result.different, result.crashed) == (None, {}, {}, {})
    assert path_of(result) == KINDS[model_type]
    assert any("keeps no cache" in notice for notice in result.notices["ppo"]) == (model_type == "rwkv")


@pytest.mark.parametrize("model_type", REFUSED)
def test_both_trainers_refuse_with_the_cause(model_type):
    result = sweep.check_type(model_type, ["packed", "ppo"])
    assert [REFUSED[model_type] in message for message in result.refused.values()] == [True, True]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_sweep_outlives_a_crash_and_a_hang(monkeypatch):
    def check_type(model_type, names):
        if model_type == "dies":
            os._exit(3)
        time.sleep(60 * (model_type == "hangs"))
        return sweep.Result(model_type)

    monkeypatch.setattr(sweep, "check_type", check_type)
    results = sweep.sweep(["dies", "hangs", "works"], checks.CHECKS, jobs=2, timeout=3)
    assert {result.model_type: result.crashed.get("process") for result in results} == {
        "dies": "It ended with status 3.",
        "hangs": "It ran out of time.",
        "works": None,
    }


def test_the_table_groups_types_and_keeps_the_introduction(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"# Title\n\n{MARKER}\nstale\n")
    results = [sweep.Result(name, notices={"packed": []}) for name in ("qwen2", "llama")]
    results.append(sweep.Result("xlm", refused={"packed": "XLM is not causal: it sees more. Choose another."}))
    write_table(page, results)
    text = page.read_text()
    assert text.startswith("# Title") and "stale" not in text
    assert "| per document | fused | llama, qwen2 |" in text
    assert "| Refused: it is not causal | xlm |" in text
