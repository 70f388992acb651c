"""Tiny policies and trainers, and PPO written out plainly: one sample at a time, with nothing kept or shared."""

import copy

import torch

from hf_pretrain import CharTokenizer, PPOConfig, PPOTrainer
from tests.trainers.decoders import decoder, stepped

TOKENIZER = CharTokenizer.from_text("abcde ")
EOS = TOKENIZER.eos_token_id
PROMPTS = ["a", "abc dea", "cc", "e d b"]


def policy(name="llama", **changes):
    return decoder(name, **{"vocab_size": len(TOKENIZER), "eos_token_id": EOS} | changes)


def count_a(outputs):
    return [output.count("a") - 0.3 * len(output) for output in outputs]


class Recorded:
    """A reward function that keeps what it saw and what it gave."""

    def __init__(self, function=count_a):
        self.function, self.calls = function, []

    def __call__(self, prompts, outputs, output_ids):
        rewards = self.function(outputs)
        self.calls.append(list(zip(prompts, output_ids, rewards, strict=True)))
        return rewards


def ppo_trainer(model, args, reward_fn=count_a, prompts=PROMPTS, trainer=None, **settings):
    settings = {"num_rollouts": 4, "ppo_epochs": 2, "init_kl_coef": 0.3} | settings
    settings["gen_kwargs"] = {"max_new_tokens": 6} | settings.get("gen_kwargs", {})
    keywords = {"processing_class": TOKENIZER, "train_dataset": prompts} | (trainer or {})
    return PPOTrainer(model, args, reward_fn=reward_fn, ppo_config=PPOConfig(**settings), **keywords)


def logprobs_and_hidden(model, prompt, response, config):
    ids, seen = torch.tensor([TOKENIZER.encode(prompt) + response]), []
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        logits = model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    predicting = slice(-len(response) - 1, -1)
    logits = logits[0, predicting, : len(TOKENIZER)] / config.gen_kwargs["temperature"]
    logits[: config.gen_kwargs["min_new_tokens"], EOS] = -torch.inf
    return logits.log_softmax(1)[range(len(response)), response], seen[0][0, predicting]


class PlainPPO:
    """Make it from the untrained model. Each of its updates is plain SGD on a whole round."""

    def __init__(self, model, config, learning_rate=0.1):
        self.model, self.reference = copy.deepcopy(model), copy.deepcopy(model)
        self.config, self.learning_rate, self.logs = config, learning_rate, []

    def _pass(self, prompt, response):
        logprobs, hidden = logprobs_and_hidden(self.model, prompt, response, self.config)
        head = self.model.ppo_value_head
        return logprobs, head.output(head.hidden(hidden).relu())[:, 0]

    @torch.no_grad()
    def _experience(self, prompt, response, score):
        config, (logprobs, values) = self.config, self._pass(prompt, response)
        log_ratio = logprobs - logprobs_and_hidden(self.reference, prompt, response, config)[0]
        rewards = (-config.init_kl_coef * log_ratio).tolist()
        for place, part in enumerate(score) if isinstance(score, list) else [(-1, score)]:
            rewards[place] += part
        following = [*values.tolist()[1:], 0.0]
        deltas = [r + config.gamma * after - now for r, after, now in zip(rewards, following, values, strict=True)]
        advantages = [
            sum((config.gamma * config.lam) ** gap * delta for gap, delta in enumerate(deltas[time:]))
            for time in range(len(deltas))
        ]
        return logprobs, values, torch.tensor(advantages), (-log_ratio).exp() - 1 + log_ratio

    def train_round(self, samples):
        config = self.config
        parts = zip(*(self._experience(*sample) for sample in samples), strict=True)
        old_logprobs, old_values, advantages, kl = map(torch.cat, parts)
        returns = advantages + old_values
        advantages = (advantages - advantages.mean()) / (advantages.var(correction=0) + 1e-8).sqrt()
        for _ in range(config.ppo_epochs):
            logprobs, values = map(torch.cat, zip(*(self._pass(*sample[:2]) for sample in samples), strict=True))
            ratio = (logprobs - old_logprobs).exp()
            near_ratio = ratio.clamp(1 - config.cliprange, 1 + config.cliprange)
            policy_loss = -torch.minimum(advantages * ratio, advantages * near_ratio).mean()
            near_values = old_values + (values - old_values).clamp(-config.cliprange_value, config.cliprange_value)
            value_loss = torch.maximum((values - returns) ** 2, (near_values - returns) ** 2).mean() / 2
            stepped(self.model, policy_loss + config.vf_coef * value_loss, self.learning_rate).zero_grad()
            losses = {"policy_loss": policy_loss.item(), "value_loss": value_loss.item()}
            self.logs.append(losses | {"kl": kl.sum().item() / len(samples), "ratio": ratio.mean().item()})
