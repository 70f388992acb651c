"""A training step of RWKV-7, against plain layers with the chunked recurrence under the stock Trainer."""

from functools import partial
from typing import Any

import torch._functorch.config
from transformers import Trainer, TrainingArguments

from benchmarks.comparisons.rwkv import BATCH, VOCAB, Sizes, describe, rows_of_text
from benchmarks.harness.matmuls import LIMIT, Matmul, multiply_alone, trained
from benchmarks.harness.race import race
from benchmarks.harness.report import Report
from benchmarks.harness.settings import Settings
from benchmarks.harness.training import OURS, Training, plain_and_compiled
from benchmarks.harness.turns import Side

PLAIN = "the original's layers, chunked"
RANKS = {"decay_low_rank_dim": 64, "a_low_rank_dim": 64, "v_low_rank_dim": 32, "gate_low_rank_dim": 128}


def head_size(sizes: Sizes) -> int:
    return min(64, sizes.width // 2)


def build(ours: bool, sizes: Sizes, keywords: dict[str, Any]) -> Trainer:
    dataset = rows_of_text(sizes, keywords["max_steps"])
    args = TrainingArguments(per_device_train_batch_size=BATCH, **keywords)
    if not ours:
        from benchmarks.comparisons.rwkv7_peer import PlainRwkv7

        # torch 2.13 crashes on this model's graphs when it reads them back from that cache.
        torch._functorch.config.enable_autograd_cache = False
        peer = PlainRwkv7(VOCAB, sizes.layers, sizes.width, head_size(sizes), list(RANKS.values()))
        return Trainer(model=peer, args=args, train_dataset=dataset)
    from hf_pretrain import CausalLMTrainer, Rwkv7Config, Rwkv7ForCausalLM

    shape = {"hidden_size": sizes.width, "num_hidden_layers": sizes.layers, "head_dim": head_size(sizes)}
    model = Rwkv7ForCausalLM(Rwkv7Config(vocab_size=VOCAB, **shape, **RANKS))
    return CausalLMTrainer(model=model, args=args, train_dataset=dataset, max_length=sizes.length)


def matmuls(sizes: Sizes) -> list[Matmul]:
    """Those with weights. The recurrence counts as overhead."""
    tokens, width, layers = BATCH * sizes.length, sizes.width, sizes.layers
    pairs = [(rank, layers - (name == "v_low_rank_dim")) for name, rank in RANKS.items()] + [(4 * width, layers)]
    inward = [Matmul(tokens, width, inner, count) for inner, count in pairs]
    outward = [Matmul(tokens, inner, width, count) for inner, count in pairs]
    return trained([Matmul(tokens, width, width, 4 * layers), *inward, *outward, Matmul(tokens, width, VOCAB)])


def setups(settings: Settings) -> dict[str, Training]:
    return plain_and_compiled({PLAIN: Training(partial(build, False, Sizes.of(settings)), settings)})


def sides(settings: Settings) -> dict[str, Side]:
    sizes = Sizes.of(settings)
    return {
        OURS: Training(partial(build, True, sizes), settings),
        **setups(settings),
        LIMIT: partial(multiply_alone, matmuls(sizes), settings),
    }


def compare(settings: Settings) -> Report:
    results, _, tables = race(sides(settings), settings, seconds=70)
    about = f"{describe(settings)}, in {BATCH} rows of {Sizes.of(settings).length:,}."
    return Report([about, *tables], results, None, ["numba"])
