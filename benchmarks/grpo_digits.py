"""Runs the GRPO recipe's default task with three seeds, and scores the policies that it saves on the held-out prompts.

python -m benchmarks.grpo_digits [recipe flags]

It takes half the preset's steps, at four times its rate. The accuracy is computed here, from the first token that
transformers' `generate` gives greedily.
"""

import argparse
import statistics
import tempfile
import time

from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.timing import describe_machine, markdown_table
from hf_pretrain.recipes import train_grpo
from hf_pretrain.runs.grpo import DigitsTask, GRPOOptions, parse_grpo_arguments

BAR = 0.8
AS_TRL = ["--max_steps", "200", "--learning_rate", "2e-3"]  # The settings with which TRL was measured.


def accuracy(folder: str, prompts: list[str]) -> float:
    policy, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    tokens = policy.generate(**tokenizer(prompts, return_tensors="pt"), max_new_tokens=1, do_sample=False)
    answers = tokenizer.batch_decode(tokens[:, -1:])
    return statistics.mean(answer == max(prompt[:3]) for prompt, answer in zip(prompts, answers, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options, flags = parser.parse_known_args()
    rows, scores = [], []
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            task = DigitsTask(*parse_grpo_arguments(GRPOOptions, recipe="train_grpo", argv=["--output_dir", folder]))
            held_out = [row["prompt"] for row in task.eval_prompts or ()]
            start = time.perf_counter()
            train_grpo.main([*AS_TRL, *flags, "--seed", str(seed), "--output_dir", folder])
            seconds = time.perf_counter() - start
            scores.append(accuracy(folder, held_out))
        rows.append((seed, f"{scores[-1]:.3f}", f"{seconds:.0f} s"))
    print(f"\n{describe_machine(['torch', 'transformers'])}\n")
    print(markdown_table(["seed", "held-out accuracy", "run"], rows))
    mean, nines = statistics.mean(scores), statistics.mean("9" in prompt for prompt in held_out)
    print(f"\nThe mean is {mean:.3f}, which {'meets' if mean >= BAR else 'misses'} {BAR}. Always 9 scores {nines:.3f}.")


if __name__ == "__main__":
    main()
