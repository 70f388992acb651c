import gzip

import numpy as np
import pyarrow as pa
import pytest

from hf_pretrain import InputError
from hf_pretrain.files.guesswork import guess_encoding
from hf_pretrain.files.text import read_chunks
from tests.test_imports import PACKAGE, imports_of

TEXT = "Où est le café ?\n\nIci, à côté.\n" * 20_000  # Longer than one chunk.


def read(tmp_path, data, encoding=None):
    (tmp_path / "text").write_bytes(data)
    return "".join(read_chunks(tmp_path / "text", guess_encoding(tmp_path / "text", encoding)))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_every_way_of_saving_gives_the_same_text(encoding, newline, tmp_path):
    assert read(tmp_path, TEXT.replace("\n", newline).encode(encoding)) == TEXT


def test_other_encodings_are_named_and_a_mark_outranks_the_name(tmp_path):
    assert read(tmp_path, TEXT.encode("cp1252"), "cp1252") == TEXT
    assert read(tmp_path, TEXT.encode("utf-8-sig"), "cp1252") == TEXT
    assert read(tmp_path, "中文".encode("utf-16-le"), "UTF16") == "中文"


@pytest.mark.parametrize("compress", [gzip.compress, lambda data: pa.compress(data, "zstd", asbytes=True)])
def test_archives_are_read_whole_or_refused(compress, tmp_path):
    archive = compress(TEXT.encode())
    assert read(tmp_path, archive + archive) == TEXT + TEXT
    with pytest.raises(InputError, match="cut short or damaged"):
        read(tmp_path, archive[:-5])


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        (TEXT.encode() + b"caf\xe9", None, "line 60001: undecodable bytes.*--encoding"),
        ("a\nb".encode("utf-16")[:-1], None, "line 2: undecodable"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", None, "binary data"),
        (np.arange(1, 60, dtype=np.uint16).tobytes(), None, "binary data"),
        (b"text", "utf-9", "no such encoding"),
        (b"text", "base64", "no such encoding"),
    ],
    ids=["latin", "odd length", "picture", "token ids", "unknown encoding", "not a text encoding"],
)
def test_what_is_not_text_is_refused(data, encoding, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, data, encoding)


def test_plain_reading_makes_no_guess(tmp_path):
    (tmp_path / "text").write_bytes(TEXT.encode("utf-16-le"))
    with pytest.raises(InputError, match=r"line 1: .*--encoding"):
        next(read_chunks(tmp_path / "text"))


def test_no_new_reader_guesses():
    """This list may shrink, but not grow."""
    importers = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if any(name.startswith("hf_pretrain.files.guesswork") for name in imports_of(path))
    }
    assert importers == {
        *("data/cells/vocabulary.py", "data/cells/gene_matching.py", "data/cells/matrix_market.py"),
        *("data/prompts.py", "data/text/file_formats.py", "data/text/long_text.py"),
        *("distributed/deepspeed_files.py", "files/settings.py", "hub/push.py"),
    }
