import json
from pathlib import Path

import pytest
import torch

from hf_pretrain.formats.byte_bpe import train_byte_bpe
from hf_pretrain.recipes import pretrain_lm

SMALL = "--hidden_size 32 --num_hidden_layers 1 --max_length 16 --per_device_train_batch_size 2 --eval_strategy no"


@pytest.fixture
def lines(monkeypatch):
    monkeypatch.setattr("hf_pretrain.data.text.blocks._ROWS_IN_A_BLOCK", 3)
    monkeypatch.setattr("hf_pretrain.data.text.blocks._FEWEST_TOKENS_IN_A_BLOCK", 1)
    monkeypatch.setattr("hf_pretrain.data.text.streams._DOCUMENTS_AT_ONCE", 1)
    train_byte_bpe(["Once upon a time"], 270).save_pretrained("tokenizer")
    # The lines are long, since a file with another first kilobyte counts as other data.
    return [json.dumps({"input_ids": list(range(row + 5, row + 21))}).ljust(200) for row in range(20)]


def run(lines, flags):
    Path("ids.jsonl").write_text("\n".join(lines))
    pretrain_lm.main(f"--data ids.jsonl --tokenizer_path tokenizer --streaming --max_steps 5 {SMALL} {flags}".split())


def test_a_broken_line_in_mid_run_costs_no_step_and_both_cures_work(lines, refusal, weights, history):
    broken = [*lines[:7], '{"input_ids": [1, 2', *lines[8:]]
    for folder in ("corrected", "skipped"):
        error = refusal(run, broken, f"--output_dir {folder}")
        assert "ids.jsonl, line 8" in error and error.endswith(f"saved at step 3, in {folder}/checkpoint-3.")

    run(lines, "--output_dir corrected --allow_changes")
    run(lines, "--output_dir unbroken")
    torch.testing.assert_close(weights("corrected"), weights("unbroken"), atol=0, rtol=0)

    run(broken, "--output_dir skipped --skip_broken_lines --skip_nonfinite --skip_spikes 5 --logging_steps 1")
    assert history("skipped", "dropped_broken_lines")[-1] == 1
    assert history("skipped", "skipped_nonfinite") == history("skipped", "skipped_spikes") == [0, 0]


def test_a_run_finishes_without_its_card_and_its_sample(lines, monkeypatch, caplog):
    monkeypatch.setattr("hf_pretrain.trainers.base.publisher.describe_run", lambda *_: 1 / 0)
    monkeypatch.setattr("hf_pretrain.runs.run.generate_text", lambda *_, **__: 1 / 0)
    run(lines, "--output_dir out --max_steps 1")
    assert json.loads(Path("out/run.json").read_text())["finished"]
    assert "The model card failed" in caplog.text and "Sampling failed" in caplog.text
