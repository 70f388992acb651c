"""A stream gives the same global batches on any number of processes. Threads stand in for those here."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hf_pretrain import CharTokenizer, InputError
from hf_pretrain.data.rows import StreamSettings
from hf_pretrain.data.text import Corpus
from hf_pretrain.data.text.blocks import PackedStream
from hf_pretrain.data.text.packing import PackingCollator

TEXTS = [str(7**power)[:20] for power in range(1, 61)]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_pretrain.data.text.blocks._ROWS_IN_A_BLOCK", 4)
    monkeypatch.setattr("hf_pretrain.data.text.blocks._FEWEST_TOKENS_IN_A_BLOCK", 0)
    texts = [*TEXTS[:20], "", "", *TEXTS[20:], ""]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    corpus = Corpus(tmp_path / "a.jsonl")

    def read(processes, steps, load=None, save=None, rows=12):
        """Return the steps' global batches, and the count of empty documents after them."""
        flags, barrier = [False] * processes, threading.Barrier(processes, timeout=60)
        streams = [corpus.stream(CharTokenizer.from_text("0123456789")) for _ in flags]

        def as_process(process):
            def on_any_process(flag):
                flags[process] = flag
                barrier.wait()
                answer = any(flags)
                barrier.wait()
                return answer

            stream = PackedStream(streams[process], PackingCollator(max_length=32, pad_token_id=10), seed=0)
            stream.start(StreamSettings(1, rows // processes, process, processes, on_any_process, {"num_workers": 0}))
            if load:
                stream.load(tmp_path / load)
            own = [batch["input_ids"].tolist() for batch in itertools.islice(stream, steps * rows // processes)]
            if save:
                (tmp_path / save).mkdir(exist_ok=True)
                stream.save(tmp_path / save)
            return own, stream.dropped()["empty_documents"]

        with ThreadPoolExecutor(processes) as pool:
            shares, dropped = zip(*pool.map(as_process, range(processes)), strict=True)
        size = rows // processes
        return [[row for own in shares for row in own[step * size :][:size]] for step in range(steps)], sum(dropped)

    return read


@pytest.mark.parametrize("counts", [(2, 1, 3), (2, 3, 2), (1, 4, 3), (4, 3, 1), (3, 12, 2)])
def test_two_resumes_on_other_numbers_give_the_unbroken_batches(counts, read):
    expected, dropped = read(counts[0], 12)  # Over two epochs.
    first, _ = read(counts[0], 2, save="first")
    second, _ = read(counts[1], 5, load="first", save="second")
    third, dropped_in_the_end = read(counts[2], 5, load="second")
    assert first + second + third == expected
    assert dropped_in_the_end == dropped >= 6


def test_a_global_batch_that_the_parts_cannot_share_is_refused(read):
    read(3, 1, save="first")
    with pytest.raises(InputError, match=r"in 3 parts.* global batch of 8"):
        read(2, 1, load="first", rows=8)
