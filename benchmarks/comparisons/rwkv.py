"""A training step of RWKV-4, against transformers' RWKV under the stock Trainer."""

from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import RwkvConfig, RwkvForCausalLM, Trainer, TrainingArguments
from transformers.models.rwkv import modeling_rwkv

from benchmarks.harness.matmuls import LIMIT, Matmul, multiply_alone, trained
from benchmarks.harness.race import race
from benchmarks.harness.report import Headline, Report
from benchmarks.harness.settings import Settings, real_data
from benchmarks.harness.training import OURS, STOCK, Training, plain_and_compiled
from benchmarks.harness.turns import Side

VOCAB, BATCH = 205, 2
TEXT = "text/tinyshakespeare.txt"


class Sizes(NamedTuple):
    layers: int = 6
    width: int = 512
    length: int = 1024

    @classmethod
    def of(cls, settings: Settings) -> "Sizes":
        return cls(2, 32, 16) if settings.quick else cls()


def rows_of_text(sizes: Sizes, steps: int) -> list[dict[str, torch.Tensor]]:
    shape = BATCH * steps, sizes.length
    if path := real_data(TEXT):
        rows = torch.tensor(list(path.read_bytes()[: shape[0] * shape[1]])).view(shape)
    else:
        rows = torch.randint(VOCAB, shape)
    return [{"input_ids": row, "labels": row} for row in rows]


def build(ours: bool, sizes: Sizes, keywords: dict[str, Any]) -> Trainer:
    dataset = rows_of_text(sizes, keywords["max_steps"])
    args = TrainingArguments(per_device_train_batch_size=BATCH, **keywords)
    config: dict[str, Any] = {"hidden_size": sizes.width, "num_hidden_layers": sizes.layers}
    config |= {"vocab_size": VOCAB, "context_length": sizes.length}
    if not ours:
        # The compiler would unroll the recurrence's loop over a thousand tokens, in every layer.
        modeling_rwkv.rwkv_linear_attention = torch.compiler.disable(modeling_rwkv.rwkv_linear_attention)
        return Trainer(model=RwkvForCausalLM(RwkvConfig(**config)), args=args, train_dataset=dataset)
    from hf_pretrain import CausalLMTrainer, Rwkv4Config, Rwkv4ForCausalLM

    model = Rwkv4ForCausalLM(Rwkv4Config(**config))
    return CausalLMTrainer(model=model, args=args, train_dataset=dataset, max_length=sizes.length)


def matmuls(sizes: Sizes) -> list[Matmul]:
    tokens, width, layers = BATCH * sizes.length, sizes.width, sizes.layers
    feed_forward = [Matmul(tokens, width, 4 * width, layers), Matmul(tokens, 4 * width, width, layers)]
    return trained([Matmul(tokens, width, width, 5 * layers), *feed_forward, Matmul(tokens, width, VOCAB)])


def setups(settings: Settings) -> dict[str, Training]:
    return plain_and_compiled({STOCK: Training(partial(build, False, Sizes.of(settings)), settings)})


def sides(settings: Settings) -> dict[str, Side]:
    sizes = Sizes.of(settings)
    return {
        OURS: Training(partial(build, True, sizes), settings),
        **setups(settings),
        LIMIT: partial(multiply_alone, matmuls(sizes), settings),
    }


def describe(settings: Settings) -> str:
    sizes = Sizes.of(settings)
    data = "Tiny Shakespeare's characters" if real_data(TEXT) else "random tokens (stand-ins for text)"
    return f"{sizes.layers} layers of width {sizes.width} in {settings.precision}, on {data}"


def compare(settings: Settings) -> Report:
    results, peer, tables = race(sides(settings), settings, seconds=90)
    sizes = Sizes.of(settings)
    about = f"{describe(settings)}, in {BATCH} rows of {sizes.length:,}."
    detail = f"{sizes.layers} layers of width {sizes.width}, {BATCH} rows of {sizes.length:,}, {settings.precision}"
    return Report([about, *tables], results, Headline("RWKV-4", detail, [OURS, peer]), ["numba"])
