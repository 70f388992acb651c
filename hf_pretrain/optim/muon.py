"""Muon: momentum whose update of each hidden matrix is orthogonalized, with AdamW for all other weights.

An update is scaled to the root mean square of AdamW's, about 0.2, so that one learning rate and weight decay serve
both halves. Orthogonalizing takes fifteen matmuls of each matrix's size. Matrices of one shape go through them as a
batch, which data-parallel processes share out. Under DDP every process keeps the full state. Under FSDP the momentum
is sharded as the weight is, and each matrix visits one process to be orthogonalized. Either resumes on any number.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adamw import adamw
from transformers import TrainingArguments

from hf_pretrain.distributed.processes import ProcessGroup
from hf_pretrain.distributed.shards import from_owners, is_row_sharded, local_shard, to_owners
from hf_pretrain.errors import check_range, notify_once
from hf_pretrain.optim.matrices import Block, muon_blocks

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Of the quintic, chosen for its slope at zero and not to converge.
_UPDATE_RMS = 0.2
# A batch is full at the first size once it has a matrix for each process, and at the second in any case.
BATCH_ELEMENTS, MOST_BATCH_ELEMENTS = 2**27, 2**30


@dataclass(frozen=True, kw_only=True)
class MuonConfig:
    """Muon's own settings. The learning rate, weight decay and AdamW's settings come from `TrainingArguments`.

    Args:
        momentum: The decay of the gradients' running mean.
        initial_momentum: Its value at the first step, since early gradients go stale quickly. None for `momentum`.
        momentum_warmup_steps: The steps over which it rises from the one to the other.
        nesterov: Look one step ahead along the momentum.
        ns_steps: The Newton-Schulz iterations that orthogonalize an update.
        embedding_rate_scale: The factor on the learning rate for embeddings that are not also the output layer.
        output_rate_scale: The factor for the output layer, tied or not.
        norm_rate_scale: The factor for the norms' gains and biases.
    """

    momentum: float = 0.95
    initial_momentum: float | None = 0.85
    momentum_warmup_steps: int = 1000
    nesterov: bool = True
    ns_steps: int = 5
    embedding_rate_scale: float = 1.0
    output_rate_scale: float = 1.0
    norm_rate_scale: float = 1.0

    def __post_init__(self) -> None:
        check_range("momentum", self.momentum, float, at_least=0, below=1)
        if self.initial_momentum is not None:
            check_range("initial_momentum", self.initial_momentum, float, at_least=0, below=1)
        check_range("momentum_warmup_steps", self.momentum_warmup_steps, int, at_least=0)
        check_range("ns_steps", self.ns_steps, int, at_least=1)
        for name in ("embedding_rate_scale", "output_rate_scale", "norm_rate_scale"):
            check_range(name, getattr(self, name), float, above=0)

    def momentum_at(self, step: int) -> float:
        if self.initial_momentum is None or step >= self.momentum_warmup_steps:
            return self.momentum
        initial = min(self.initial_momentum, self.momentum)
        return initial + (self.momentum - initial) * step / self.momentum_warmup_steps


class _Piece(NamedTuple):
    """Views of one block of a weight, its gradient and its momentum: (matrices, groups, outputs, inputs)."""

    weight: Tensor
    gradient: Tensor
    momentum: Tensor


class Muon(torch.optim.Optimizer):
    """One optimizer for a whole model, with a group of parameters for Muon and others for AdamW.

    Args:
        decayed: The names of the weights that get `args.weight_decay`.
        processes: Data-parallel processes, which all have the same gradients unless FSDP has sharded the model.
    """

    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments,
        config: MuonConfig,
        decayed: Collection[str],
        processes: ProcessGroup,
    ) -> None:
        self.config, self._processes = config, processes
        self._blocks: dict[Any, list[Block]] = muon_blocks(model)
        scales = _rate_scales(model, config)
        by_treatment = defaultdict(list)
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                by_treatment[weight in self._blocks, name in decayed, scales.get(weight, 1.0)].append(weight)
        if not any(uses_muon for uses_muon, _, _ in by_treatment):
            notify_once("Muon suits none of the weights that train, as with LoRA's factors, so all get AdamW.")
        groups = [
            {
                "params": weights,
                "muon": uses_muon,
                "weight_decay": args.weight_decay if decays else 0.0,
                "rate_scale": scale,
                "fused": all(weight.device.type in ("cpu", "cuda") for weight in weights),
            }
            for (uses_muon, decays, scale), weights in sorted(by_treatment.items(), reverse=True)
        ]
        betas = args.adam_beta1, args.adam_beta2
        super().__init__(groups, {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon, "steps": 0})

    def __getstate__(self) -> dict[str, Any]:
        own = {name: vars(self)[name] for name in ("config", "_processes", "_blocks")}
        return super().__getstate__() | own

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if weights:
                (self._step_muon if group["muon"] else self._step_adamw)(group, weights)
            group["steps"] += 1
        return loss

    def _step_adamw(self, group: dict[str, Any], weights: list[Any]) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), device=weight.device if group["fused"] else "cpu", dtype=torch.float32)
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
        adamw(
            [local_shard(weight) for weight in weights],
            [local_shard(weight.grad) for weight in weights],
            [local_shard(state["exp_avg"]) for state in states],
            [local_shard(state["exp_avg_sq"]) for state in states],
            [],
            [state["step"] for state in states],
            fused=group["fused"] or None,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"] * group["rate_scale"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )

    def _step_muon(self, group: dict[str, Any], weights: list[Any]) -> None:
        rate, momentum = group["lr"], self.config.momentum_at(group["steps"])
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        buffers = [local_shard(self.state[weight]["momentum_buffer"]) for weight in weights]
        torch._foreach_lerp_(buffers, [local_shard(weight.grad) for weight in weights], 1 - momentum)
        if group["weight_decay"]:
            torch._foreach_mul_([local_shard(weight) for weight in weights], 1 - rate * group["weight_decay"])

        if is_row_sharded(weights[0]):
            for alike in self._sharded_batches(weights):
                self._step_sharded(alike, rate, momentum)
            return
        for pieces in self._batches(weights):
            updates = self._updates(pieces, momentum)
            scale = _UPDATE_RMS * math.sqrt(max(updates.shape[1:]))
            for piece, update in zip(pieces, updates.split([len(piece.weight) for piece in pieces]), strict=True):
                piece.weight.add_(update.unflatten(1, piece.weight.shape[1:3]), alpha=-rate * scale)

    def _batches(self, weights: list[Any]) -> Iterator[list[_Piece]]:
        """Yield the weights' blocks in batches of one shape and of bounded size, in the same order on every process."""
        waiting: dict[tuple[Any, ...], list[_Piece]] = defaultdict(list)
        for weight in weights:
            for block in self._blocks[weight]:
                piece = _Piece(*map(block.view, (weight, weight.grad, self.state[weight]["momentum_buffer"])))
                _, groups, outputs, inputs = piece.weight.shape
                kind = groups * outputs, inputs, weight.dtype, weight.device
                waiting[kind].append(piece)
                count = sum(len(each.weight) for each in waiting[kind])
                limit = BATCH_ELEMENTS if count >= self._processes.size else MOST_BATCH_ELEMENTS
                if count * groups * outputs * inputs >= limit:
                    yield waiting.pop(kind)
        yield from waiting.values()

    def _updates(self, pieces: list[_Piece], momentum: float) -> Tensor:
        """Return a batch's orthogonalized directions, (matrices, outputs, inputs). Each process computes a share."""
        processes, count = self._processes, sum(len(piece.weight) for piece in pieces)
        share = math.ceil(count / processes.size)
        directions, start = [], processes.process * share
        for piece in pieces:
            own = slice(max(start, 0), max(start + share, 0))
            direction = piece.momentum[own]
            if self.config.nesterov:
                direction = piece.gradient[own].lerp(direction, momentum)
            directions.append(direction.flatten(1, 2))
            start -= len(piece.weight)
        updates = orthogonalize(torch.cat(directions), self.config.ns_steps)
        if processes.size == 1:
            return updates
        padded = F.pad(updates, (0, 0, 0, 0, 0, share - len(updates)))
        return processes.gather(padded.contiguous()).flatten(0, 1)[:count].to(updates.device)

    def _sharded_batches(self, weights: list[Any]) -> Iterator[list[Any]]:
        """Yield weights of one shape and one set of blocks, as many at a time as can be dealt out evenly."""
        by_kind = defaultdict(list)
        for weight in weights:
            by_kind[weight.shape, weight.dtype, *self._blocks[weight]].append(weight)
        owners = weights[0].device_mesh.shape[-1]
        for alike in by_kind.values():
            size = owners * max(BATCH_ELEMENTS // (owners * alike[0].numel()), 1)
            yield from (alike[start : start + size] for start in range(0, len(alike), size))

    def _step_sharded(self, weights: list[Any], rate: float, momentum: float) -> None:
        """Update a batch of FSDP's weights. Stacked experts are cut between matrices, so they need not travel."""
        first = weights[0]
        directions = torch.stack([local_shard(self.state[weight]["momentum_buffer"]) for weight in weights])
        if self.config.nesterov:
            directions = torch.stack([local_shard(weight.grad) for weight in weights]).lerp_(directions, momentum)
        if first.ndim == 3:
            self._orthogonalize_blocks(directions.flatten(0, 1), self._blocks[first])
        else:
            owned = to_owners(directions, len(first), first.device_mesh)
            self._orthogonalize_blocks(owned, self._blocks[first])
            directions = from_owners(owned, len(weights), first.device_mesh).to(directions.device)
        torch._foreach_add_([local_shard(weight) for weight in weights], directions.unbind(), alpha=-rate)

    def _orthogonalize_blocks(self, matrices: Tensor, blocks: list[Block]) -> None:
        """Replace each block of (matrices, rows, columns) with its update, before the learning rate."""
        for block in blocks if len(matrices) else ():
            view = block.view(matrices)
            updates = orthogonalize(view.flatten(1, 2), self.config.ns_steps)
            view.copy_(updates.unflatten(1, view.shape[1:3])).mul_(_UPDATE_RMS * math.sqrt(max(updates.shape[1:])))


def orthogonalize(matrices: Tensor, steps: int = 5) -> Tensor:
    """Bring the singular values of (matrices, rows, columns) near 1, by Newton-Schulz iterations. Zero stays zero.

    The result is in bf16 on a GPU that has it, and otherwise in fp32: emulated bf16 is some twenty times slower.
    """
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices  # The Gram matrix is then the smaller one.
    norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
    has_bf16 = x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    x = (x / norms.clamp(min=1e-7)).to(torch.bfloat16 if has_bf16 else norms.dtype)
    a, b, c = _COEFFICIENTS
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


def _rate_scales(model: Any, config: MuonConfig) -> dict[Tensor, float]:
    """Return the factor on the learning rate for the weights of embeddings, norms and the output layer."""
    scales = {}
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            scales[module.weight] = config.embedding_rate_scale
        elif type(module).__name__.endswith("Norm"):
            scales |= dict.fromkeys(module.parameters(), config.norm_rate_scale)
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return scales if head is None else scales | dict.fromkeys(head.parameters(), config.output_rate_scale)
