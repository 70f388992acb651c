import os
import time
from pathlib import Path

import pytest

from hf_pretrain import cli
from hf_pretrain.files import cache


@pytest.fixture
def entries(tmp_path):
    """Entries of 100 KB by name, last used 30, 10 and 0 days ago."""

    def build(entry):
        (entry / "tokens").write_bytes(bytes(100_000))
        return {}

    made = {}
    for name, days in {"old": 30, "middle\x1b": 10, "new": 0}.items():
        (tmp_path / name).touch()
        made[name], _ = cache.cached(["documents", cache.file_stamps([tmp_path / name])], build)
        os.utime(made[name], (time.time() - days * 86400,) * 2)
    (tmp_path / "new").unlink()
    return made


def test_the_list_shows_size_kind_and_sources_as_text(entries, tmp_path, capsys):
    cli.main(["cache"])
    *rows, last = capsys.readouterr().out.splitlines()
    assert [row.split()[0] for row in rows] == [entry.name for entry in entries.values()]
    assert rows[1].endswith("middle\\x1b") and rows[2].endswith(f"{tmp_path / 'new'} (1 gone)")
    assert "KB" in rows[0] and "documents" in rows[0] and "3 entries of 30" in last


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("", "omn"),
        ("--older_than 20", "mn"),
        ("--orphaned", "om"),
        ("--max_size 0.15MB", "n"),
        ("--max_size 150KB --orphaned", "m"),
        ("--max_size 0 --dry_run", "omn"),
    ],
)
def test_prune(flags, kept, entries):
    cli.main(["cache", "prune", *flags.split()])
    assert "".join(name[0] for name, entry in entries.items() if entry.exists()) == kept


def test_prune_spares_what_is_being_written_or_is_not_ours(entries, tmp_path, capsys):
    theirs = [cache.root() / name / "notes.txt" for name in ("notes", "a" * 32, "b" * 32)]
    theirs[2].parent.symlink_to(tmp_path)
    killed = cache.root() / ("c" * 32)
    for path in [*theirs, killed / "tokens", killed.with_suffix(".lock")]:
        path.parent.mkdir(exist_ok=True)
        path.touch()

    def build(entry):
        cli.main(["cache", "prune", "--max_size", "0", "--older_than", "0"])
        assert entry.is_dir()
        return {}

    cache.cached(["documents"], build)
    assert capsys.readouterr().out.count("is being written") == 1
    assert all(map(Path.exists, theirs)) and not any(map(Path.exists, [killed, *entries.values()]))


@pytest.mark.parametrize("flags", ["--orphaned", "prune --max_size 5XB", "prune --older_than nan"])
def test_a_mistake_deletes_nothing(flags, entries):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["cache", *flags.split()])
    assert all(map(Path.exists, entries.values()))
