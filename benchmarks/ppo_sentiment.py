"""Trains `--config ppo-sentiment`, and reports P(positive) on held-out prompts, before and after, with KL and samples.

python -m benchmarks.ppo_sentiment prompts_train.txt prompts_eval.txt [recipe flags]

The figures are computed here from the saved model, in fp32, with transformers' `generate` and `pipeline`.
"""

import argparse
import math
import statistics
import tempfile
import time
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase, pipeline

from benchmarks.timing import describe_machine, markdown_table
from hf_pretrain.data.prompts import read_prompts
from hf_pretrain.recipes import train_ppo
from hf_pretrain.runs.ppo import PPOOptions, parse_ppo_arguments

BATCH, SHOWN, BAR = 64, 8, 0.80


class Sample(NamedTuple):
    text: str
    kl: float
    """The response's log-probability under the policy, less that under the reference."""


@torch.no_grad()
def sample(
    policy: PreTrainedModel,
    reference: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: list[str],
    new: int,
) -> list[Sample]:
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    plain = {"do_sample": True, "top_k": 0, "pad_token_id": tokenizer.eos_token_id}
    output = policy.generate(**inputs, **plain, max_new_tokens=new, output_logits=True, return_dict_in_generate=True)
    responses = output.sequences[:, inputs.input_ids.shape[1] :]
    is_eos = (responses == tokenizer.eos_token_id).long()
    sampled = is_eos.cumsum(1) - is_eos == 0
    kl = torch.zeros(len(prompts))
    if reference is not policy:
        mask = torch.cat([inputs.attention_mask, sampled], 1)
        logits = reference(output.sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(0)).logits
        for step, own in enumerate(output.logits):
            gaps = own.log_softmax(-1) - logits[:, step - responses.shape[1] - 1].log_softmax(-1)
            kl += gaps.gather(1, responses[:, step, None])[:, 0] * sampled[:, step]
    return list(map(Sample, tokenizer.batch_decode(output.sequences, skip_special_tokens=True), kl.tolist()))


def mean_and_error(values: list[float]) -> str:
    return f"{statistics.mean(values):.3f} ± {statistics.stdev(values) / math.sqrt(len(values)):.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("training_prompts")
    parser.add_argument("held_out_prompts")
    paths, flags = parser.parse_known_args()
    prompts = [row["prompt"] for row in read_prompts(paths.held_out_prompts)]
    if shared := {row["prompt"] for row in read_prompts(paths.training_prompts)}.intersection(prompts):
        parser.error(f"{len(shared)} of the held-out prompts are training prompts too")

    with tempfile.TemporaryDirectory() as folder:
        argv = [*flags, "--config", "ppo-sentiment", "--prompts", paths.training_prompts, "--output_dir", folder]
        argv += ["--eval_strategy", "no", "--eval_on_start", "false", "--save_strategy", "no"]
        options, _ = parse_ppo_arguments(PPOOptions, recipe="train_ppo", argv=argv)
        start = time.perf_counter()
        train_ppo.main(argv)
        seconds = time.perf_counter() - start
        trained = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    original = AutoModelForCausalLM.from_pretrained(options.model_name_or_path, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model_name_or_path, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    judge = pipeline("text-classification", options.reward_model, top_k=None, batch_size=BATCH, device="cpu")
    new = options.ppo_config().gen_kwargs["max_new_tokens"]

    rows, shown = [], []
    for name, policy in {"before": original, "after": trained}.items():
        torch.manual_seed(0)
        batches = [prompts[start : start + BATCH] for start in range(0, len(prompts), BATCH)]
        samples = [each for batch in batches for each in sample(policy, original, tokenizer, batch, new)]
        verdicts = judge([each.text for each in samples])
        positive = [label["score"] for labels in verdicts for label in labels if label["label"] == options.reward_label]
        rows.append((name, mean_and_error(positive), mean_and_error([each.kl for each in samples])))
        shown += [f"\nThe first {SHOWN} samples {name}:"]
        shown += [f"  {score:.2f} {each.text!r}" for score, each in zip(positive[:SHOWN], samples, strict=False)]
    print(*shown, f"\n{describe_machine(['torch', 'transformers'])}\n", sep="\n")
    print(markdown_table(["", "P(positive)", "KL per response, nats"], rows))
    print(f"\nMeans and standard errors over {len(prompts)} held-out prompts. The recipe ran for {seconds:.0f} s.")
    print(f"This {'meets' if statistics.mean(positive) >= BAR else 'misses'} {BAR:.2f}.")


if __name__ == "__main__":
    main()
