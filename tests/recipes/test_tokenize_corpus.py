import os
import sys
from pathlib import Path

import dill
import pytest

from hf_pretrain import CharTokenizer, cli
from hf_pretrain.recipes.tokenize_corpus import main, parse
from tests.data.text.test_shard_writing import contents

DATA = "my $(text); 'a'.txt"
JOB = ["--data", DATA, "--tokenizer_path", "letters", "--shard_size", "200", "--workers", "1"]
SLURM = [*JOB, "--output", "out", "--num_tasks", "3", "--executor", "slurm", "--partition", "cpu"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # The executors set variables.
    Path(DATA).write_text("".join(f"line {number}\n" for number in range(100)))
    CharTokenizer.from_text(Path(DATA).read_text()).save_pretrained("letters")


@pytest.fixture
def submitted(monkeypatch):
    scripts = []
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr("datatrove.executor.slurm.launch_slurm_job", lambda script, *_: scripts.append(script) or "1")
    return scripts


def test_the_local_executor_writes_what_one_task_does_also_with_used_logs():
    cli.main(["tokenize", *JOB, "--output", "direct"])
    for output in ("first", "second"):
        main([*JOB, "--output", output, "--num_tasks", "3"])
        assert contents(output) == contents("direct")


def test_slurm_tasks_get_the_flags_from_a_pickle_and_not_from_the_script(submitted):
    cli.main(["tokenize", *JOB, "--output", "direct"])
    main([*SLURM, "--account", "lab", "--parallel", "2"])
    assert {"#SBATCH --array=0-2%2", "#SBATCH --account=lab", "#SBATCH --partition=cpu"} < set(submitted[0].split("\n"))
    assert "$(text)" not in "".join(submitted) and str(Path(sys.executable).parent) in submitted[0]
    executor = dill.loads(Path(submitted[0].split()[-1]).read_bytes())
    for rank in range(3):
        executor.pipeline[0](None, rank, executor.world_size)
    assert contents("out") == contents("direct")


def test_slurms_flags_say_so_when_nothing_goes_to_slurm(caplog):
    parse(SLURM)
    parse([*JOB, "--output", "out", "--time", "1:00:00"])
    assert [message.split()[0] for message in caplog.messages if "no effect" in message] == ["time"]


@pytest.mark.parametrize(
    ("flag", "value", "words"),
    [
        ("--partition", "cpu\necho", "goes into a Slurm script"),
        ("--logging_dir", "my logs", "goes into a Slurm script"),
        ("--logging_dir", "out/logs", "inside --output"),
        ("--data", "missing.txt", "no such file"),
    ],
)
def test_a_mistake_submits_nothing(flag, value, words, submitted, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*SLURM, flag, value])
    assert words in capsys.readouterr().err and not submitted and not Path("out").exists()
