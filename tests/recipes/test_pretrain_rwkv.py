import json
import math
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from hf_pretrain import Rwkv4Config, Rwkv4ForCausalLM, cli
from hf_pretrain.data.text import demo_text
from hf_pretrain.recipes import pretrain_rwkv
from hf_pretrain.runs import parse_arguments

TEXT = "".join(f"Line {number}: the café is open.\n" for number in range(100))
SMALL = "--hidden_size 16 --max_length 16 --per_device_train_batch_size 4 --logging_steps 1 --eval_steps 100".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def text_file(in_a_new_folder):
    Path("text.txt").write_text(TEXT, encoding="utf-8")


def run(flags="", length="--max_steps 4"):
    pretrain_rwkv.main(["--data", "text.txt", "--output_dir", "run", *SMALL, *length.split(), *flags.split()])


def test_one_command_learns_english(history):
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1", pretrain_rwkv.__file__]
    done = subprocess.run([*launch, "--max_steps", "60", "--prompt", "The "], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    counts = Counter(demo_text().read_text(encoding="utf-8"))
    unigram = -sum(count / counts.total() * math.log(count / counts.total()) for count in counts.values())
    assert history("runs/pretrain_rwkv", "eval_loss")[-1] < unigram - 0.6
    assert "Sample:\nThe " in done.stdout
    assert "runs/pretrain_rwkv/training_curves.png" in done.stdout
    assert Path("runs/pretrain_rwkv/training_curves.png").stat().st_size > 10_000
    assert isinstance(AutoModelForCausalLM.from_pretrained("runs/pretrain_rwkv"), Rwkv4ForCausalLM)


def test_the_same_command_resumes_past_a_half_written_checkpoint(weights, caplog, capsys, monkeypatch):
    run("--save_steps 1 --output_dir unbroken")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(pretrain_rwkv.CausalLMTrainer, "save_state", lambda self: 1 / 0)
        run("--save_steps 1")
    Path("run/checkpoint-4/trainer_state.json").write_text('{"global')

    run("--save_steps 1")
    assert "Resuming from run/checkpoint-3" in caplog.text
    torch.testing.assert_close(weights("run"), weights("unbroken"), atol=0, rtol=0)

    saved_at = Path("run/model.safetensors").stat().st_mtime_ns
    run("--logging_steps 2")
    assert "is finished" in capsys.readouterr().out
    assert Path("run/model.safetensors").stat().st_mtime_ns == saved_at


def test_another_run_needs_overwrite_which_spares_other_files(refusal, history):
    run()
    Path("run/notes.txt").write_text("mine")
    assert "max_steps was 4, now 2" in refusal(run, "--max_steps 2")
    Path("text.txt").write_text(TEXT.replace("Line 1:", "Line 2:"), encoding="utf-8")
    assert "data was" in refusal(run)
    assert "would write over it" in refusal(run, "--model_name_or_path run/checkpoint-4 --overwrite_output_dir")
    assert "too short" in refusal(run, "--max_length 5000 --overwrite_output_dir")
    before = {path: path.stat().st_mtime_ns for path in Path("run").rglob("*") if path.is_file()}
    assert "optim adamw_torch_fused: Invalid beta" in refusal(run, "--adam_beta2 95 --overwrite_output_dir")
    assert before == {path: path.stat().st_mtime_ns for path in Path("run").rglob("*") if path.is_file()}

    stale = [Path("run", name) for name in ("pytorch_model.bin", "pytorch_model.bin.index.json", "spiece.model")]
    for path in stale:
        path.write_text("old")
    run("--max_steps 2 --overwrite_output_dir")
    assert not any(map(Path.exists, stale))
    assert len(history("run", "loss")) == 2
    assert [path.name for path in Path("run").glob("checkpoint-*")] == ["checkpoint-2"]
    assert Path("run/notes.txt").read_text() == "mine"
    Path("run/run.json").unlink()
    assert "already holds" in refusal(run)


def test_stop_lower_the_rate_and_go_on(history, refusal, caplog, capsys, monkeypatch):
    def terminate_at_step_two(self, args, state, control, **kwargs):
        if state.global_step == 2:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(TrainerCallback, "on_step_end", terminate_at_step_two)
        run("--learning_rate 1e-2")
    assert stop.value.code == 143
    assert not Path("run/model.safetensors").exists()

    record = Path("run/run.json").read_text()
    assert "seed was 42, now 1" in refusal(run, "--seed 1")
    assert "global_batch_size was 4, now 8" in refusal(run, "--gradient_accumulation_steps 2")
    assert "hidden_size was 16, now 32" in refusal(run, "--hidden_size 32 --allow_changes")
    assert Path("run/run.json").read_text() == record

    run("--learning_rate 1e-3")
    assert "learning_rate was 0.01, now 0.001" in caplog.text
    assert history("run", "learning_rate") == pytest.approx([1e-2, 1e-2 * 0.1**0.25, 1e-3 * 0.1**0.5, 1e-3 * 0.1**0.75])
    run("--learning_rate 1e-3")
    assert "is finished" in capsys.readouterr().out


def test_a_finished_run_can_only_be_extended(history, refusal):
    run()
    assert "finished run with other settings" in refusal(run, "--learning_rate 1e-4")
    run("--max_steps 6")
    assert len(history("run", "loss")) == 6
    shutil.rmtree("run/checkpoint-6")
    shutil.rmtree("run/checkpoint-4")
    assert "no checkpoint to extend it from" in refusal(run, "--max_steps 8")


def test_a_runs_inputs_are_never_replaced(refusal):
    Path("run").mkdir()
    shutil.copy("text.txt", "run/samples.jsonl")
    assert "would write over it" in refusal(run, "--data run/*.jsonl --overwrite_output_dir")
    Path("run/run.json").write_text('{"seed": 1}')
    assert "would write over it" in refusal(run, "--config run/run.json --overwrite_output_dir")
    assert Path("run/samples.jsonl").read_text(encoding="utf-8") == TEXT


def test_other_starting_weights_are_another_run(refusal):
    run("--output_dir base")
    run("--model_name_or_path base")
    run("--output_dir base --seed 1 --overwrite_output_dir")
    assert "model_name_or_path was" in refusal(run, "--model_name_or_path base")


def test_weights_alone_are_not_resumed_from(refusal, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(pretrain_rwkv.CausalLMTrainer, "save_state", lambda self: 1 / 0)
        run("--save_only_model")
    assert "holds only weights" in refusal(run, "--save_only_model")


def test_a_diverged_run_stops_and_is_not_finished(refusal):
    assert "The loss is nan at step" in refusal(run, "--learning_rate 1e30 --max_steps 20")
    assert not Path("run/model.safetensors").exists()


def test_the_default_final_rate_follows_the_peak(history):
    run("--learning_rate 1e-5")
    assert history("run", "learning_rate") == pytest.approx([1e-5 * 0.1 ** (step / 4) for step in range(4)])


def test_encodings_train_the_same_model(weights):
    run("--output_dir clean")
    for encoding, flag in [("utf-16", ""), ("cp1252", "--encoding cp1252")]:
        Path("text.txt").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
        run(f"--output_dir {encoding} {flag}")
        torch.testing.assert_close(weights(encoding), weights("clean"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (b"", "", "text.txt: holds no text"),
        (b"short", "", "text.txt: too short"),
        (b"sixteen letters.", "--eval_strategy no", "text.txt: too short"),
        (b"\x7fELF\0\0\0\1", "", "text.txt, line 1: a zero byte"),
        (TEXT.encode("cp1252"), "", "text.txt, line 1: undecodable bytes"),
        (b"", "--data test.txt", "test.txt: no such file or folder. Did you mean text.txt?"),
        (TEXT.encode(), "--head_qk_dim -1", "head_qk_dim"),
        (TEXT.encode(), "--tokenizer_path none.json", "none.json: no such file"),
        (TEXT.encode(), "--report_to tensorbord", "Did you mean tensorboard?"),
        (TEXT.encode(), "--output_dir text.txt/run", "is a file"),
        (TEXT.encode(), "--data .", "would write over it"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_mistakes_get_one_line_and_leave_nothing(data, flags, message, refusal):
    Path("text.txt").write_bytes(data)
    assert message in refusal(run, flags)
    assert not Path("run").exists()


def test_mini_epochs_have_a_fixed_length_and_set_the_saves(history):
    run("--samples_per_epoch 14 --save_every_epochs 2 --save_total_limit 9", length="--num_train_epochs 5")
    assert sorted(int(path.name.split("-")[1]) for path in Path("run").glob("checkpoint-*")) == [6, 12, 15]
    assert history("run", "num_input_tokens_seen")[-1] == 5 * 12 * 16


def test_any_tokenizer_and_a_given_evaluation_text(history, caplog):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train(["text.txt"], vocab_size=280, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save("bpe.json")
    run("--tokenizer_path bpe.json --eval_data text.txt")
    assert "is trained on too" in caplog.text
    assert "held out" not in caplog.text
    assert AutoTokenizer.from_pretrained("run").encode(TEXT) == tokenizer.encode(TEXT).ids
    targets = tokenizer.encode(TEXT).ids[1:]
    bits = history("run", "eval_loss")[-1] / math.log(2) * len(targets)
    assert history("run", "eval_bits_per_byte")[-1] == pytest.approx(bits / len(tokenizer.decode(targets).encode()))


def test_continuing_from_a_pth(history, caplog):
    run("--head_qk_dim 8 --max_steps 20 --output_dir first")
    cli.main(["convert", "first", "original/trained-1.pth", "--to", "pth"])
    run("--model_name_or_path original/trained-1.pth --eval_on_start --hidden_size 32 --l2_wrap")
    assert history("run", "eval_loss")[0] == pytest.approx(history("first", "eval_loss")[-1], rel=1e-2)
    assert history("run", "learning_rate")[:2] == pytest.approx([3e-5, 3e-5 + 2.7e-4 / 50])
    assert "hidden_size=32 is ignored: the saved model has 16" in caplog.text
    assert json.loads(Path("run/config.json").read_text())["l2_wrap"]
    assert "original" not in Path("run/run.json").read_text()


@pytest.mark.parametrize(
    ("preset", "vocab_size", "parameters", "learning_rate"),
    [
        ("rwkv-enwik8", 205, 20_692_992 + 2 * 256 * 512, 8e-4),
        ("rwkv-L12-D768", 50277, 169_342_464 + 2 * 256 * 768, 6e-4),
        ("rwkv-L24-D1024", 50277, 430_397_440 + 2 * 256 * 1024, 4e-4),
        ("rwkv-L24-D2048", 50277, 1_515_106_304 + 2 * 256 * 2048, 3e-4),
        ("rwkv-shakespeare", 68, 875_520, 3e-3),
    ],
)
def test_presets(preset, vocab_size, parameters, learning_rate):
    argv = ["--config", preset]
    options, args = parse_arguments(pretrain_rwkv.Options, recipe="x", default_config="rwkv-tiny", argv=argv)
    with torch.device("meta"):
        sizes = {name: getattr(options, name) for name in options.architecture}
        assert Rwkv4ForCausalLM(Rwkv4Config(vocab_size=vocab_size, **sizes)).num_parameters() == parameters
    assert args.learning_rate == learning_rate
    assert (args.max_steps, args.num_train_epochs) == ((2000, 3) if "shakespeare" in preset else (-1, 500))
