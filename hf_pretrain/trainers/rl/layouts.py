"""The ways to run a batch of rollouts through a model, and the probe that picks the fastest one that is exact.

Where prompts are shared, what runs once is a prompt less its last token. Each response starts from that token, so
every log-probability comes from a position of its own.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_pretrain.distributed.shards import has_sharded_layers, is_sharded
from hf_pretrain.errors import collecting_notices, notify_once
from hf_pretrain.fastpaths.attention import examine_attention, per_document_attention
from hf_pretrain.fastpaths.patching import swapped
from hf_pretrain.fastpaths.probe import FallbackNeeded, Probe, attempt
from hf_pretrain.models.rwkv_common import CACHE_FIELD, RecurrentCache
from hf_pretrain.ops.devices import host_copy, upload
from hf_pretrain.ops.shared_prefix_attention import SharedPrefixLayout
from hf_pretrain.trainers.rl.rollouts import Rollout, RolloutBatch

_SHORT = 32  # Padding rows to this length costs less than another call.


class Call(NamedTuple):
    """One call of the model."""

    inputs: dict[str, Any]
    wanted: Tensor | None  # A mask of the positions that predict response tokens.
    trunk: Tensor | None  # The frozen layers' output at the positions of `input_ids`.
    tokens: Tensor | slice = slice(None)  # Which of the batch's response tokens those are.
    setting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """The context in which the model's layers must run, and run again if they are checkpointed."""


Run = Callable[[Call], Any]  # Makes a call whose logits are not wanted, and returns the model's output.


class PaddedRows:
    """The plain way: a row for each rollout, with its own copy of the prompt."""

    def always_shares(self, model: PreTrainedModel) -> bool:
        """Whether each distinct prompt runs once, in any batch."""
        return False

    def calls(self, model: PreTrainedModel, batch: RolloutBatch, run: Run) -> list[Call]:
        """Return the calls that give the batch's logits, after making any that they build on."""
        inputs = {"input_ids": batch.input_ids, "attention_mask": torch.ones_like(batch.input_ids), "use_cache": False}
        return [Call(inputs, batch.predicts, None if batch.trunk is None else batch.trunk.clone())]


@dataclass(frozen=True)
class OneRow(PaddedRows):
    """All rollouts in one row, without padding. One whose prompt is there already attends to that copy.

    Args:
        longest_rollout, longest_row: The limits within which this is exact.
        windows: The `windows` of `per_document_attention`, by each layer's path.
    """

    longest_rollout: float
    longest_row: float
    windows: Mapping[str, int] = field(default_factory=dict)

    def always_shares(self, model: PreTrainedModel) -> bool:
        return self.longest_rollout == self.longest_row == math.inf

    def calls(self, model: PreTrainedModel, batch: RolloutBatch, run: Run) -> list[Call]:
        prefixes, ends, sources = _prompts_of(batch)
        prefixes = prefixes * (sources != torch.arange(len(sources)))
        columns = torch.arange(batch.input_ids.shape[1])
        kept = (prefixes[:, None] <= columns) & (columns < ends[:, None])
        if len(columns) > self.longest_rollout or kept.sum() > self.longest_row:
            limit = self.longest_rollout if len(columns) > self.longest_rollout else self.longest_row
            notify_once(f"{type(model).__name__} attends otherwise past {limit} tokens, so longer batches are padded.")
            return super().calls(model, batch, run)

        places, device = kept.flatten().nonzero().T, batch.input_ids.device
        layout = SharedPrefixLayout((ends - prefixes).tolist(), prefixes.tolist(), sources.tolist(), device)
        inputs = {"position_ids": upload(places % len(columns), device), "document_layout": layout, "use_cache": False}
        # A reference's frozen layers are empty.
        modules = dict(model.named_modules()) if self.windows else {}
        windows = {modules[path]: size for path, size in self.windows.items() if path in modules}
        call = _call_at(places, batch, inputs, host_copy(batch.predicts)[kept][None])
        return [call._replace(setting=lambda: _without_a_mask(model, windows))]


@contextlib.contextmanager
def _without_a_mask(model: PreTrainedModel, windows: Mapping[nn.Module, int]) -> Iterator[None]:
    """Attend by the layout. Given no mask, GPT-2 and others would wait for the device to look for padding."""
    unchecked = swapped(model.base_model, "warn_if_padding_and_no_attention_mask", lambda *_: None)
    with per_document_attention(model, windows), unchecked:
        yield


class RepeatedState(PaddedRows):
    """For a recurrent model: a row for each distinct prompt, and then one for each response from its prompt's state.

    Rows of similar lengths share a call. Prompts have their own even if none repeats, since all processes must compute
    their gradients in the same order.
    """

    def always_shares(self, model: PreTrainedModel) -> bool:
        return not _checkpoints_reentrantly(model)  # DDP would get each gradient twice.

    def calls(self, model: PreTrainedModel, batch: RolloutBatch, run: Run) -> list[Call]:
        if not self.always_shares(model):
            notify_once("With use_reentrant=True, training runs a prompt once for each of its completions.")
            return super().calls(model, batch, run)
        (prefixes, ends, sources), width = _prompts_of(batch), batch.input_ids.shape[1]
        lengths, device, calls = ends - prefixes, batch.input_ids.device, []
        first_tokens = lengths.cumsum(0) - lengths
        for prompts in _similar(sources.unique(), prefixes):
            columns = torch.arange(max(int(prefixes[prompts].max()), 1))
            inputs = {"attention_mask": upload((columns < prefixes[prompts, None]).long(), device), "use_cache": True}
            states = run(_call_at(prompts[:, None] * width + columns, batch, inputs))[CACHE_FIELD]

            for rows in _similar(torch.isin(sources, prompts).nonzero().squeeze(1), lengths):
                state, steps = copy.copy(states), torch.arange(int(lengths[rows].max()))
                state.batch_select_indices(upload(torch.searchsorted(prompts, sources[rows]), device))
                places = rows[:, None] * width + (prefixes[rows, None] + steps).minimum(ends[rows, None] - 1)
                wanted = steps < lengths[rows, None]
                call = _call_at(places, batch, {CACHE_FIELD: state, "use_cache": False}, wanted)
                calls.append(call._replace(tokens=upload((first_tokens[rows, None] + steps)[wanted], device)))
        return calls


def _similar(rows: Tensor, lengths: Tensor) -> list[Tensor]:
    """Group the rows whose `lengths[row]` are all short, or within a factor of two. Each group keeps their order."""
    sizes = lengths[rows].clamp(min=_SHORT).log2().ceil()
    return [rows[sizes == size] for size in sizes.unique()]


def in_order(calls: Sequence[Call], results: Sequence[Tensor]) -> Tensor:
    """Join the calls' results, each (its tokens, ...), in the order of the batch's tokens."""
    if len(calls) == 1:
        return results[0]
    tokens: list[Any] = [call.tokens for call in calls]
    return torch.cat(list(results)).index_select(0, torch.cat(tokens).argsort())


def _checkpoints_reentrantly(model: Any) -> bool:
    layers = (module for module in model.modules() if getattr(module, "gradient_checkpointing", False))
    return any(layer._gradient_checkpointing_func.keywords.get("use_reentrant", True) for layer in layers)


def _prompts_of(batch: RolloutBatch) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's first predicting position, its length, and the first row that has the same tokens before it."""
    ids, prefixes = host_copy(batch.input_ids), host_copy(batch.predicts).int().argmax(1)
    first_rows: dict[bytes, int] = {}
    prompts = (row[:length].tobytes() for row, length in zip(ids.numpy(), prefixes.tolist(), strict=True))
    sources = [first_rows.setdefault(prompt, index) for index, prompt in enumerate(prompts)]
    return prefixes, prefixes + host_copy(batch.lengths), torch.tensor(sources)


def _call_at(places: Tensor, batch: RolloutBatch, inputs: dict[str, Any], wanted: Tensor | None = None) -> Call:
    """Return a call on the batch's tokens at `places` (rows, length), which count through its padded rows."""
    device = batch.input_ids.device
    ids = upload(host_copy(batch.input_ids).flatten()[places], device)
    trunk = None if batch.trunk is None else batch.trunk.flatten(0, 1)[upload(places, device)]
    return Call(inputs | {"input_ids": ids}, None if wanted is None else upload(wanted, device), trunk)


def choose_layout(probe: Probe, prompts_repeat: bool) -> PaddedRows:
    """Return the fastest layout that is exact for the model. Call it under `probe.conditions()`.

    Args:
        prompts_repeat: Whether prompts have several responses each. The plain way then comes with a notice.
    """
    layout, reason = attempt(_fast_layout, probe, prompts_repeat)
    if reason is not None and prompts_repeat:
        notify_once(f"Training runs a prompt once for each of its completions: {type(probe.bare).__name__} {reason}.")
    return layout or PaddedRows()


def _fast_layout(probe: Probe, prompts_repeat: bool) -> PaddedRows:
    """Return a checked layout, or raise `FallbackNeeded`."""
    with collecting_notices(show=False):  # They are about packed documents.
        found, model = examine_attention(probe), probe.bare
    layout: PaddedRows
    if found.fallback_reason is None:
        paths = {module: path for path, module in model.named_modules()}
        windows = {paths[module]: size for module, size in found.masked_windows.items()}
        layout = OneRow(found.window, found.max_packed_length, windows)
    elif found.attends or not prompts_repeat:
        raise FallbackNeeded(found.fallback_reason)
    elif has_sharded_layers(model) or any(map(is_sharded, model.parameters())):
        raise FallbackNeeded("is recurrent and sharded, and a second pass would gather its weights again")
    else:
        with torch.no_grad():
            if not isinstance(probe(use_cache=True).get(CACHE_FIELD), RecurrentCache):
                raise FallbackNeeded("keeps no state that passes gradients on")
        layout = RepeatedState()
    _check_layout(probe, layout)
    return layout


@torch.no_grad()
def _check_layout(probe: Probe, layout: PaddedRows) -> None:
    """Check that two responses to one prompt have the logits of padded rows."""
    ids = probe.input_ids[0].cpu()
    rows, scores = [ids[:5], torch.cat([ids[:3], ids[-2:]])], torch.zeros(2)
    batch = RolloutBatch.of([Rollout(row, None, scores, scores) for row in rows], probe.device)

    def run(call: Call) -> Any:
        with call.setting():
            return probe(**call.inputs)

    def logits_of(calls: list[Call]) -> Tensor:
        return in_order(calls, [run(call).logits[call.wanted] for call in calls])

    calls, plain = (each.calls(probe.bare, batch, run) for each in (layout, PaddedRows()))
    logits = logits_of(calls)
    if not probe.agree(logits, logits_of(plain)):
        raise FallbackNeeded("gives other logits after a shared prompt")
    # Counting positions along the row is wrong, but in a new model by less than rounding. ALiBi needs none.
    has_alibi = getattr(probe.bare.config, "position_embedding", None) == "alibi"
    if isinstance(layout, OneRow) and not has_alibi:
        inputs = calls[0].inputs
        inputs["position_ids"] = inputs["position_ids"].max() - inputs["position_ids"]
        if torch.equal(logits_of(calls), logits):
            raise FallbackNeeded("ignores position_ids")
