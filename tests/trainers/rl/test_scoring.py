"""Reward functions in both conventions, the figures and tables made of their scores, and the log of samples."""

import asyncio
import functools
import json
import math

import numpy as np
import pytest
import torch
from transformers import TrainerState

from hf_pretrain import CharTokenizer, InputError
from hf_pretrain.distributed.processes import ProcessGroup
from hf_pretrain.trainers.rl.metrics import Meters, Result, summarize, table
from hf_pretrain.trainers.rl.prompts import Prompt
from hf_pretrain.trainers.rl.sample_log import SampleLog
from hf_pretrain.trainers.rl.scoring import Rewards
from hf_pretrain.trainers.rl.user_functions import Sample

TOKENIZER = CharTokenizer.from_text("abc ")
EOS = TOKENIZER.eos_token_id
CHAT = [{"role": "user", "content": "a"}]
ALONE = ProcessGroup(torch.device("cpu"))


def sample(output, given="a", position=0, **columns):
    prompt = Prompt(position, [0], columns, False, position, given)
    return Sample(prompt, "as read", output, [*TOKENIZER.encode(output), EOS], True)


def scored(functions, samples, **options):
    return Rewards(functions, "reward_funcs", TOKENIZER, **options)(samples)


def length(completions, **kwargs):
    return [len(completion) for completion in completions]


def only_b(completions, **kwargs):
    return [1.0 if "b" in completion else None for completion in completions]


@pytest.mark.parametrize("trlx", [False, True])
def test_each_convention_gets_its_own_keywords_in_either_trainer(trlx):
    seen, state = [], TrainerState(global_step=7)

    def of_trl(completions, **kwargs):
        seen.append(
            json.loads(json.dumps({"completions": completions, "prompts": kwargs["prompts"]})) | {"all": kwargs}
        )
        kwargs["prompts"][0][0]["content"] = "changed"
        return [0]

    def of_trlx(samples, **kwargs):
        seen.append(kwargs | {"samples": samples})
        return [0]

    def of_neither(prompts):
        seen.append(prompts)
        return [0]

    scored([of_trl, of_trl, of_trlx, of_neither], [sample("b", CHAT, answer=3)], trlx=trlx, state=lambda: state)
    _, trl, trlx_keywords, prompts = seen
    assert (trl["prompts"], trl["completions"]) == ([CHAT], [[{"role": "assistant", "content": "b"}]])
    assert CHAT[0]["content"] == "a"
    assert trl["all"].keys() == {"prompts", "completion_ids", "trainer_state", "log_metric", "log_extra", "answer"}
    assert trl["all"]["completion_ids"] == [[*TOKENIZER.encode("b"), EOS]] and trl["all"]["trainer_state"] is state
    texts = {"samples": ["as readb"], "prompts": ["as read"], "outputs": ["b"]}
    assert trlx_keywords == texts | {"tokenizer": TOKENIZER, "answer": [3]}
    assert prompts == (["as read"] if trlx else [CHAT])


def test_a_completion_reads_as_it_decodes_alone():
    written, implied = sample(" b"), Sample(sample("").source, "a", " b", TOKENIZER.encode("b"), False)
    assert [score.total for score in scored(length, [written, implied])] == [2, 1]


def test_a_response_template_parses_the_message():
    tokenizer, seen = CharTokenizer.from_text("abc <>"), []
    fields = {"reasoning_content": {"open": "<", "close": ">"}, "content": {"close": tokenizer.eos_token}}
    tokenizer.response_template = {"defaults": {"role": "assistant"}, "start_anchor": " ", "fields": fields}
    prompt = Prompt(0, tokenizer.encode("a "), {}, False, 0, CHAT)
    response = Sample(prompt, "a ", "<ab>c", [*tokenizer.encode("<ab>c"), tokenizer.eos_token_id], True)
    Rewards(lambda completions: seen.extend(completions) or [0], "reward_funcs", tokenizer)([response])
    assert seen == [[{"role": "assistant", "reasoning_content": "ab", "content": "c"}]]


def test_weights_none_and_the_logged_figures():
    def logs(completions, log_metric, log_extra):
        log_metric("count", 1), log_metric("count", torch.tensor(2)), log_metric("reward", 9)
        log_extra("upper", [completion.upper() for completion in completions])
        return torch.tensor([math.nan, math.nan, 4.0])

    def per_token(outputs):
        return [[1, 2], None, [3]]

    samples = [sample("b"), sample("a"), sample("ab")]
    scores = scored([only_b, functools.partial(logs), per_token], samples, weights=[2, 0.5, -1])
    assert [score.total for score in scores] == pytest.approx([-1, math.nan, 1], nan_ok=True)
    assert [score.per_token.tolist() for score in scores] == [[-1, 0], [0, 0], [-3, 0, 4]]
    assert [score.extra for score in scores] == [{"upper": text} for text in ("B", "A", "AB")]

    meters = Meters(torch.device("cpu"))
    meters.add_scores(scores, ALONE)
    expected = {"rewards/only_b/mean": 1, "rewards/logs/mean": 4, "rewards/logs/std": 0, "rewards/per_token/mean": 3}
    expected |= {"unscored_fraction": 1 / 3, "count": 1.5, "metric_reward": 9}
    assert meters.report(ALONE).items() >= expected.items()
    results = [Result(each, score.total, None, score) for each, score in zip(samples, scores, strict=True)]
    figures, rows = summarize(results, None)
    assert figures.items() >= (expected | {"reward": 0, "reward_std": 1}).items() and "kl" not in figures
    assert table(rows).splitlines()[3].split() == ["as", "read", "a", "-", "-", "-", "-"]


def test_functions_of_one_name_are_logged_apart():
    class Grader:
        def __call__(self, completions):
            return [0]

    assert Rewards([length, Grader(), length], "", None).names == ["length", "Grader", "length_2"]


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_async_functions_run_together_and_always_in_one_loop(in_a_loop):
    barrier, loops = asyncio.Barrier(2), set()

    async def meets(completions, **kwargs):
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(barrier.wait(), 20)
        return length(completions)

    class Judge:
        async def __call__(self, completions):
            return await meets(completions)

    def twice():
        return [scored([meets, length, Judge()], [sample("ab")])[0].total for _ in range(2)]

    async def notebook():
        return twice()

    assert (asyncio.run(notebook()) if in_a_loop else twice()) == [6, 6]
    assert len(loops) == 1


def test_a_per_token_reward_of_trlx_survives_an_empty_output(caplog):
    def dense(outputs, tokenizer):
        rewards = [[0.0] * len(tokenizer(output).input_ids) for output in outputs]
        for each in rewards:
            each[-1] = 5.0
        return rewards

    scores = scored(dense, [sample("ab"), sample("")], trlx=True)
    assert [score.per_token.tolist() for score in scores] == [[0, 5, 0], [5]]
    assert "fails on an empty output" in caplog.text

    def shared_out(outputs):
        return [[6 / len(ids)] * len(ids) for ids in map(TOKENIZER.encode, outputs)]

    assert [score.total for score in scored(shared_out, [sample("ab"), sample("")])] == pytest.approx([6, 6])


def test_a_passing_failure_is_not_blamed_on_an_empty_output():
    faults = [IndexError("once")]

    def flaky(outputs):
        if faults:
            raise faults.pop()
        return [len(output) for output in outputs]

    with pytest.raises(InputError, match="raised IndexError"):
        scored(flaky, [sample("ab"), sample("")])


def test_a_lone_function_of_trl_may_give_none_in_ppo():
    scores = scored(only_b, [sample("b"), sample("a")], trlx=True)
    assert [score.total for score in scores] == pytest.approx([1, math.nan], nan_ok=True)


async def fails_on_b(completions):
    return [1 / (completion != "b") for completion in completions]


@pytest.mark.parametrize(
    ("functions", "options", "message"),
    [
        ([], {}, "is empty"),
        ([length, only_b], {"weights": [1]}, "reward_weights has 1 entry. Give one for each of length, only_b"),
        ([length, 3], {}, "must be a function"),
        ([length, fails_on_b], {}, r"fails_on_b, in reward_funcs, raised ZeroDiv.*test_scoring.py.* of prompt 1"),
        (lambda completions: [0, math.inf], {}, "gave inf for the sample of prompt 1"),
        (lambda completions: [0, "1"], {}, "gave '1' for the sample of prompt 1"),
        (lambda completions: [[math.nan, 0], [0, 0]], {}, "gave nan for the sample of prompt 0"),
        (lambda completions: [0], {}, "gave 1 rewards for 2 samples"),
        (lambda log_extra: log_extra("x", [1]) or [0, 0], {}, "log_extra 1 value of x for 2 samples"),
    ],
)
def test_mistakes(functions, options, message):
    with pytest.raises(InputError, match=message):
        scored(functions, [sample("a"), sample("b", position=1)], **options)


@pytest.mark.parametrize("after", ["", " and then the same long instruction" * 9])
def test_the_table_shows_what_tells_rows_apart(after):
    questions = ["What is 17+25?", "What is 38+44?"]
    prompts = [f"{'You are a careful assistant. ' * 9}{question}{after}" for question in questions]
    rows = [{"prompt": prompt, "output": "\x1b[2J", "reward": 0.0} for prompt in prompts for _ in range(8)]
    shown = table(rows)
    assert "17+25" in shown and "38+44" in shown and shown.count("0.000") == 5 and "\x1b" not in shown


def test_the_log_of_samples_is_strict_json_and_goes_back_to_a_checkpoint(tmp_path):
    def write(log, step):
        columns = {"answer": np.int64(3), "reward": {"odd": "\u2028\ud800"}}
        samples = [sample(text, CHAT, position, **columns) for position, text in [(1, "a" * 999), (0, "b")]]
        scores = scored(lambda outputs: only_b(outputs), samples)
        log.write(step, samples, scores, advantage=torch.tensor([0, 0.5]))

    path, first = tmp_path / "completions.jsonl", SampleLog(tmp_path, ALONE)
    for step in range(3):
        write(first, step)
    unbroken = path.read_bytes()
    for step, left in [(1, unbroken), (2, unbroken[:-50]), (2, unbroken[: unbroken.index(b'{"step": 2') + 5])]:
        path.write_bytes(left)
        resumed = SampleLog(tmp_path, ALONE)
        for each in range(step, 3):
            write(resumed, each)
        assert path.read_bytes() == unbroken

    rows = [json.loads(line, parse_constant=pytest.fail) for line in unbroken.decode().splitlines()]
    assert [(row["step"], row["reward"], row["advantage"]) for row in rows[:3]] == [
        (0, 1, 0.5),
        (0, None, 0),
        (1, 1, 0.5),
    ]
    assert (rows[1]["prompt"], rows[1]["completion"], rows[1]["rewards"]) == (CHAT, "a" * 999, {"<lambda>": None})
    assert rows[1]["columns"] == {"answer": 3, "reward": {"odd": "\u2028\ud800"}}
