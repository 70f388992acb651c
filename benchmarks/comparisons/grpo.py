"""One GRPO step against TRL 1.20, and each loss against TRL's on the same completions.

The model is random, so a completion's length is geometric, with a mean that the number of end tokens sets.
"""

import importlib
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from benchmarks.harness.race import Race, race
from benchmarks.harness.report import Headline, Report
from benchmarks.harness.settings import Settings, install_peer
from benchmarks.harness.training import OURS, Training
from benchmarks.harness.turns import Clock, Side
from benchmarks.timing import markdown_table

TRL_VERSION, TRL = "1.20.0", "TRL 1.20"
GROUP, TOLERANCE = 8, 1e-5
LOSSES: dict[str, dict[str, Any]] = {
    "GRPO": {"loss_type": "grpo"},
    "Dr. GRPO": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "DAPO": {"loss_type": "dapo", "epsilon_high": 0.28, "mask_truncated_completions": True},
    "sequence-level ratios": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.05},
    "DAPO's loss with a KL term": {"beta": 0.1, "temperature": 0.7},
    "RLOO": {"method": "rloo", "beta": 0.05},
}


class Task(NamedTuple):
    """A random Llama, and a step's prompts of random tokens."""

    layers: int = 4
    width: int = 256
    heads: int = 4
    key_heads: int = 4
    inner: int = 688
    vocab: int = 4096
    end_tokens: int = 128
    prompts: int = 4
    prompt_tokens: int = 128
    new_tokens: int = 64
    batch_size: int = GROUP

    def policy(self, device: str = "cpu") -> LlamaForCausalLM:
        config = LlamaConfig(
            vocab_size=self.vocab,
            hidden_size=self.width,
            intermediate_size=self.inner,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_heads,
            bos_token_id=None,
            eos_token_id=list(range(self.end_tokens)),
        )
        torch.manual_seed(0)
        with torch.device(device):
            return LlamaForCausalLM(config)

    def tokenizer(self) -> PreTrainedTokenizerFast:
        words = Tokenizer(models.WordLevel({f"<{token}>": token for token in range(self.vocab)}, "<0>"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<0>", pad_token="<0>")

    def dataset(self) -> Dataset:
        rows = np.random.default_rng(0).integers(self.end_tokens, self.vocab, (self.prompts, self.prompt_tokens))
        return Dataset.from_dict({"prompt": [" ".join(f"<{token}>" for token in row) for row in rows]})

    def arguments(self) -> dict[str, Any]:
        return {
            "per_device_train_batch_size": self.batch_size,
            "gradient_accumulation_steps": self.prompts * GROUP // self.batch_size,
            "learning_rate": 1e-6,
            "max_grad_norm": 0.0,
        }

    def about(self) -> str:
        return f"{self.prompts} prompts of {self.prompt_tokens} tokens x {GROUP} completions of up to {self.new_tokens}"


LONG = Task(end_tokens=16, prompts=2, prompt_tokens=16, new_tokens=512)
TINY = Task(2, 32, 4, 2, 64, vocab=64, end_tokens=8, prompts=4, prompt_tokens=6, new_tokens=10)

Reward = Callable[..., list[float]]


def parity(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(ids[0] % 2) for ids in completion_ids]


def ours(task: Task, model: Any, reward: Reward, keywords: dict[str, Any], **method: Any) -> Trainer:
    from hf_pretrain import GRPOConfig, GRPOTrainer

    return GRPOTrainer(
        model,
        TrainingArguments(**task.arguments() | keywords),
        train_dataset=task.dataset(),
        processing_class=task.tokenizer(),
        reward_funcs=reward,
        grpo_config=GRPOConfig(num_generations=GROUP, max_completion_length=task.new_tokens, **method),
    )


def trl(task: Task, model: Any, reward: Reward, keywords: dict[str, Any], **method: Any) -> Trainer:
    sys.path.insert(0, str(install_peer("trl", TRL_VERSION)))
    import trl

    if not torch.backends.cuda.is_built():  # On the simulated device, Triton's interpreter cannot run TRL's kernel.
        importlib.import_module("trl.kernels.chunked_logprob")._TRITON_AVAILABLE = False  # type: ignore[attr-defined]
    is_rloo = method.pop("method", "grpo") == "rloo"
    config, trainer = (trl.RLOOConfig, trl.RLOOTrainer) if is_rloo else (trl.GRPOConfig, trl.GRPOTrainer)
    sizes = {"num_generations": GROUP, "max_completion_length": task.new_tokens}
    args = config(**task.arguments() | keywords | sizes | method, gradient_checkpointing=False)
    assert not args.activation_checkpointing
    return trainer(model, reward, args, train_dataset=task.dataset(), processing_class=task.tokenizer())


# Speed


def train(build: Callable[..., Trainer], task: Task, settings: Settings, clock: Clock, compiled: bool = False) -> None:
    """Run one side, and note the mean length of its completions."""
    lengths: list[int] = []

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        clock.notes["length"] = sum(lengths) / len(lengths)
        return parity(completion_ids)

    Training(partial(build, task, task.policy(settings.device), reward), settings, is_compiled=compiled)(clock)


def sides(settings: Settings, task: Task | None = None) -> dict[str, Side]:
    task = task or (TINY if settings.quick else Task())
    return {OURS: partial(train, ours, task, settings), TRL: partial(train, trl, task, settings)}


def race_trl(task: Task, settings: Settings) -> Race:
    compiled = {f"{TRL}, compiled": partial(train, trl, task, settings, compiled=True)}
    return race(sides(settings, task) | compiled, settings, seconds=90)


# Losses


class Steps(TrainerCallback):
    """Trains, and keeps each step's loss and gradient, and the largest share of ratios that a step clipped."""

    def __init__(self, trainer: Trainer) -> None:
        self.gradients: list[Tensor] = []
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(self)
        trainer.train()
        logs = [entry for entry in trainer.state.log_history if "loss" in entry]
        self.losses = np.array([entry["loss"] for entry in logs])
        self.clipped = max(entry["clip_ratio/region_mean"] for entry in logs)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self.gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))


def differences(method: dict[str, Any], scratch: Path) -> tuple[float, float, float]:
    """Train on two sampled batches twice each, and then TRL on the same completions.

    Returns:
        The largest difference of a step's loss, that of its gradient relative to its norm, and the clipped share.
    """
    tokenizer, folder = TINY.tokenizer(), scratch / "policy"
    TINY.policy().save_pretrained(folder)  # TRL loads its reference by the policy's name.
    sampled: dict[tuple[int, ...], list[list[int]]] = defaultdict(list)

    def recording(prompts: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        for prompt, ids in zip(prompts, completion_ids, strict=True):
            sampled[tuple(tokenizer.encode(prompt))].append(ids)
        return parity(completion_ids)

    def replay(prompt_ids: list[list[int]], *_: Any, **__: Any) -> Any:
        completions = [sampled[tuple(ids)].pop(0) for ids in prompt_ids]
        return completions if method.get("method") == "rloo" else (completions, None, None)

    keywords = {"output_dir": str(scratch / "losses"), "use_cpu": True, "bf16": False, "report_to": "none"}
    keywords |= {"max_steps": 4, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    keywords |= {"optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant"}
    own = Steps(ours(TINY, LlamaForCausalLM.from_pretrained(folder), recording, keywords, num_iterations=2, **method))
    peer: Any = trl(TINY, LlamaForCausalLM.from_pretrained(folder), parity, keywords, num_iterations=2, **method)
    peer._generate_single_turn = replay
    other = Steps(peer)
    gradients = ((a - b).norm() / b.norm() for a, b in zip(own.gradients, other.gradients, strict=True))
    return np.abs(own.losses - other.losses).max(), max(gradients).item(), other.clipped


def losses_table(scratch: Path) -> str:
    rows = []
    for name, method in LOSSES.items():
        loss, gradient, clipped = differences(method, scratch)
        if not max(loss, gradient) <= TOLERANCE:
            raise AssertionError(f"{name} differs from TRL's by {loss:.1e}, and its gradient by {gradient:.1e}.")
        rows.append([name, f"{loss:.0e}", f"{gradient:.0e}", f"{clipped:.0%}"])
    return markdown_table(["", "loss", "gradient, relative", "most ratios clipped"], rows)


def compare(settings: Settings) -> Report:
    losses = losses_table(settings.scratch)
    task, long = (TINY, TINY._replace(prompt_tokens=2, new_tokens=20)) if settings.quick else (Task(), LONG)
    first, second = (race_trl(each, settings) for each in (task, long))

    def lengths(run: Race) -> str:
        own, peer = (run.results[name].notes["length"] for name in (OURS, run.peer))
        return f"Their mean length was {own:.0f}, and {peer:.0f} in TRL."

    model = f"{task.layers} layers of width {task.width}"
    paragraphs = [
        f"A random Llama of {model} in {settings.precision}, with a vocabulary of {task.vocab:,}. A step samples, "
        f"scores and trains on {task.about()}. {lengths(first)}",
        *first.paragraphs,
        f"Short prompts leave less to share. With {long.about()}. {lengths(second)}",
        *second.paragraphs,
        "The largest differences from TRL over four steps in fp32, with a tiny Llama and the same completions:",
        losses,
    ]
    results = first.results | {f"{name}, long completions": side for name, side in second.results.items()}
    detail = f"{model}, {task.prompts} prompts x {GROUP} completions, {settings.precision}"
    return Report(paragraphs, results, Headline("GRPO", detail, [OURS, first.peer]))
