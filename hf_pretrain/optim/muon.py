"""Muon: momentum whose update of each hidden matrix is orthogonalized, with AdamW for all other weights.

An update is scaled to the root mean square of AdamW's, about 0.2, so that one learning rate and weight decay serve
both halves. Orthogonalizing takes fifteen matmuls of each matrix's size. Matrices of one shape go through them as a
batch, which data-parallel processes share out. Every process keeps the full state, so it resumes on any number.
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
from hf_pretrain.errors import check_range, notify_once
from hf_pretrain.optim.matrices import Block, muon_blocks

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Of the quintic, chosen for its slope at zero and not to converge.
_UPDATE_RMS = 0.2
_ELEMENTS_IN_A_BATCH = 2**27  # For each process. This bounds the temporaries at a few times 256 MB in bf16.


@dataclass(frozen=True, kw_only=True)
class MuonConfig:
    """Muon's own settings. The learning rate, weight decay and AdamW's settings come from `TrainingArguments`.

    Args:
        momentum: The decay of the gradients' running mean.
        initial_momentum: Its value at the first step, since early gradients go stale quickly. None for `momentum`.
        momentum_warmup_steps: The steps over which it rises from the one to the other.
        nesterov: Look one step ahead along the momentum.
        ns_steps: The Newton-Schulz iterations that orthogonalize an update.
        output_rate_scale: The factor on the learning rate for an output layer that is not tied to the embedding.
    """

    momentum: float = 0.95
    initial_momentum: float | None = 0.85
    momentum_warmup_steps: int = 1000
    nesterov: bool = True
    ns_steps: int = 5
    output_rate_scale: float = 0.5

    def __post_init__(self) -> None:
        check_range("momentum", self.momentum, float, at_least=0, below=1)
        if self.initial_momentum is not None:
            check_range("initial_momentum", self.initial_momentum, float, at_least=0, below=1)
        check_range("momentum_warmup_steps", self.momentum_warmup_steps, int, at_least=0)
        check_range("ns_steps", self.ns_steps, int, at_least=1)
        check_range("output_rate_scale", self.output_rate_scale, float, above=0)

    def momentum_at(self, step: int) -> float:
        if self.initial_momentum is None or step >= self.momentum_warmup_steps:
            return self.momentum
        initial = min(self.initial_momentum, self.momentum)
        return initial + (self.momentum - initial) * step / self.momentum_warmup_steps


class _Piece(NamedTuple):
    """One block of a weight, and of the direction that it is about to move in: (matrices, groups, outputs, inputs)."""

    weight: Tensor
    gradient: Tensor
    momentum: Tensor


class Muon(torch.optim.Optimizer):
    """One optimizer for a whole model, with a group of parameters for Muon and others for AdamW.

    Args:
        decayed: The names of the weights that get `args.weight_decay`.
        processes: Data-parallel processes, which all have the same gradients.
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
        output_weights = _output_weights(model)
        by_treatment = defaultdict(list)
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                by_treatment[weight in self._blocks, name in decayed, weight in output_weights].append(weight)
        if not any(uses_muon for uses_muon, _, _ in by_treatment):
            notify_once("Muon suits none of the weights that train, as with LoRA's factors, so all get AdamW.")
        groups = [
            {
                "params": weights,
                "muon": uses_muon,
                "weight_decay": args.weight_decay if decays else 0.0,
                "rate_scale": config.output_rate_scale if is_output else 1.0,
                "fused": all(weight.device.type in ("cpu", "cuda") for weight in weights),
            }
            for (uses_muon, decays, is_output), weights in sorted(by_treatment.items(), reverse=True)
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
            weights,
            [weight.grad for weight in weights],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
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
        buffers = [self.state[weight]["momentum_buffer"] for weight in weights]
        torch._foreach_lerp_(buffers, [weight.grad for weight in weights], 1 - momentum)
        if group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - rate * group["weight_decay"])

        for pieces in self._batches(weights):
            directions = [p.gradient.lerp(p.momentum, momentum) if self.config.nesterov else p.momentum for p in pieces]
            updates = self._orthogonalize_shared(torch.cat([each.flatten(1, 2) for each in directions]))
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
                if sum(each.weight.numel() for each in waiting[kind]) >= _ELEMENTS_IN_A_BATCH * self._processes.size:
                    yield waiting.pop(kind)
        yield from waiting.values()

    def _orthogonalize_shared(self, matrices: Tensor) -> Tensor:
        """Orthogonalize (matrices, outputs, inputs). Each process does an equal share, and gathers the others'."""
        count, processes = len(matrices), self._processes
        if processes.size == 1:
            return orthogonalize(matrices, self.config.ns_steps)
        share = math.ceil(count / processes.size)
        own = matrices[processes.process * share :][:share]
        done = F.pad(orthogonalize(own, self.config.ns_steps), (0, 0, 0, 0, 0, share - len(own)))
        return processes.gather(done.contiguous()).flatten(0, 1)[:count].to(matrices.device)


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


def _output_weights(model: Any) -> set[nn.Parameter]:
    """Return the weights of the output layer, less any that it shares with the embedding."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    return set() if head is None else set(head.parameters()) - tables
