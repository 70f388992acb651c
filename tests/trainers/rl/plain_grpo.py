"""GRPO and RLOO written out plainly: one completion at a time, with nothing shared or skipped."""

import copy
import statistics

import torch

from hf_pretrain import GRPOConfig, GRPOTrainer
from tests.trainers.decoders import stepped
from tests.trainers.rl.plain import EOS, PROMPTS, TOKENIZER

OFF_POLICY = {"num_iterations": 2, "epsilon": 0.02}
VARIANTS = {
    "dapo": OFF_POLICY | {"epsilon_high": 0.05, "mask_truncated_completions": True},
    "grpo": OFF_POLICY | {"loss_type": "grpo", "beta": 0.3, "temperature": 0.8, "delta": 1.03},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True},
    "gspo": OFF_POLICY | {"importance_sampling_level": "sequence", "scale_rewards": "batch", "beta": 0.2},
    "decoupled": {"multi_objective_aggregation": "normalize_then_sum", "beta": 0.3, "use_bias_correction_kl": False},
    "rloo": OFF_POLICY | {"method": "rloo", "beta": 0.3, "mask_truncated_completions": True},
    "normalized_rloo": {"method": "rloo", "beta": 0.0, "normalize_advantages": True, "reward_clip_range": (-1, 0.8)},
}


def batches_of(size, accumulation=1):
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}


def letters(completions, **_):
    return [text.count("a") - 0.3 * len(text) for text in completions]


def patchy(prompts, completions, **_):
    """Equal throughout one prompt's group, and None for some completions of the others."""
    pairs = zip(prompts, completions, strict=True)
    return [0.7 if prompt == "cc" else None if text.startswith("b") else len(set(text)) / 3 for prompt, text in pairs]


class Rounds:
    """A reward of None, which keeps the prompts and completions of each call."""

    def __init__(self):
        self.seen = []

    def __call__(self, prompts, completions, completion_ids):
        self.seen.append(list(zip(prompts, completions, completion_ids, strict=True)))
        return [None] * len(prompts)


def grpo_trainer(model, args, rewards=letters, prompts=PROMPTS, trainer=None, **settings):
    config = GRPOConfig(**{"num_generations": 4, "max_completion_length": 6} | settings)
    keywords = {"processing_class": TOKENIZER, "train_dataset": prompts} | (trainer or {})
    return GRPOTrainer(model, args, reward_funcs=rewards, grpo_config=config, **keywords)


def standardized(values, among, divide=True):
    """Subtract the mean of `values`, and divide by the deviation of `among`. None stays, and counts in neither."""
    known, among = [value for value in values if value is not None], [value for value in among if value is not None]
    divisor = (statistics.stdev(among) if len(among) > 1 else 0) + 1e-4 if divide else 1
    return [None if value is None else (value - statistics.mean(known)) / divisor for value in values]


class PlainGRPO:
    """Make it from the untrained model. Each of its updates is plain SGD."""

    def __init__(self, model, config, functions, learning_rate=0.1):
        self.model, self.reference = copy.deepcopy(model), copy.deepcopy(model)
        self.config, self.functions, self.learning_rate, self.logs = config, functions, learning_rate, []

    def _logprobs(self, model, prompt, ids):
        tokens = torch.tensor([TOKENIZER.encode(prompt) + ids])
        logits = model.eval()(input_ids=tokens, use_cache=False).logits[0, -len(ids) - 1 : -1]
        return (logits / self.config.temperature).log_softmax(1)[range(len(ids)), ids]

    def _groups(self, values):
        size = self.config.num_generations
        return [values[start : start + size] for start in range(0, len(values), size)]

    def _weighted(self, columns):
        weights = self.config.reward_weights or [1] * len(columns)
        rows = [
            [w * r for w, r in zip(weights, row, strict=False) if r is not None] for row in zip(*columns, strict=True)
        ]
        return [sum(row) if row else None for row in rows]

    def _advantages(self, columns, kls):
        config, rewards = self.config, self._weighted(columns)
        if config.method == "rloo":
            low, high = config.reward_clip_range or (-1e9, 1e9)
            pairs = zip(rewards, kls, strict=True)
            advantages = []
            for group in self._groups(
                [None if r is None else min(max(r, low), high) - config.beta * k for r, k in pairs]
            ):
                for index, reward in enumerate(group):
                    others = [other for other in group[:index] + group[index + 1 :] if other is not None]
                    advantages.append(reward - statistics.mean(others) if others and reward is not None else None)
            return standardized(advantages, advantages) if config.normalize_advantages else advantages
        if config.multi_objective_aggregation == "normalize_then_sum":
            total = self._weighted([[r for g in self._groups(each) for r in standardized(g, g)] for each in columns])
            return standardized(total, total)
        scale = config.scale_rewards
        groups = self._groups(rewards)
        return [a for g in groups for a in standardized(g, rewards if scale == "batch" else g, scale != "none")]

    def train_round(self, samples, steps=1):
        """Train on a round's (prompt, text, ids), which make `steps` optimizer steps in each iteration."""
        config = self.config
        prompts, texts, all_ids = zip(*samples, strict=True)
        kept = [ids[-1] == EOS or not config.mask_truncated_completions for ids in all_ids]
        with torch.no_grad():
            old = [self._logprobs(self.model, p, ids) for p, _, ids in samples]
            can_differ = config.beta and self.logs
            reference = [self._logprobs(self.reference, p, ids) for p, _, ids in samples] if can_differ else old
        kls = [(o - r).sum().item() * keep for o, r, keep in zip(old, reference, kept, strict=True)]
        columns = [function(prompts=prompts, completions=texts) for function in self.functions]
        advantages = [advantage or 0.0 for advantage in self._advantages(columns, kls)]
        tokens = sum(len(ids) * keep for ids, keep in zip(all_ids, kept, strict=True))

        size = len(samples) // steps
        for start in [*range(0, len(samples), size)] * config.num_iterations:
            loss, clipped, ratios = torch.zeros((), requires_grad=True), 0, 0
            for i in range(start, start + size):
                logprobs = self._logprobs(self.model, prompts[i], all_ids[i])
                x, was_clipped = self._losses(logprobs, old[i], reference[i], advantages[i])
                ratios += len(was_clipped) if kept[i] or was_clipped.ndim == 2 else 0
                if not kept[i]:
                    continue
                clipped += was_clipped.sum().item()
                if config.method == "rloo" or config.loss_type == "grpo":
                    loss = loss + x.mean() / size
                else:
                    loss = loss + x.sum() / (
                        tokens / steps if config.loss_type == "dapo" else size * config.max_completion_length
                    )
            stepped(self.model, loss, self.learning_rate).zero_grad()
            self.logs.append({"loss": loss.item(), "clip_ratio/region_mean": clipped / max(ratios, 1)})

    def _losses(self, logprobs, old, reference, advantage):
        """Return the tokens' losses, and whether each ratio was clipped. A completion's one ratio is (1, 1)."""
        config, ratio = self.config, (logprobs - old).exp()
        rho = ratio
        if config.method == "rloo":
            rho = (logprobs - old).sum().exp().view(1, 1)
        elif config.importance_sampling_level == "sequence":
            rho = (logprobs - old).mean().exp().view(1, 1)
        near = rho.clamp(1 - config.epsilon, 1 + (config.epsilon_high or config.epsilon))
        x = -torch.minimum(rho.clamp(max=config.delta or 1e9) * advantage, near * advantage) + 0 * logprobs
        if config.method == "grpo":
            d = reference - logprobs
            x = x + config.beta * (ratio if config.use_bias_correction_kl else 1) * (d.exp() - d - 1)
        return x, near * advantage < rho * advantage
