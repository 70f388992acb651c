"""Checks every causal-LM type of the installed transformers at a tiny size, and writes the manual's table of them."""

import argparse
import gc
import os
import sys
import warnings
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")  # A process with a thread pool cannot be forked.

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_pretrain.errors import did_you_mean
from tests.every_model.checks import CHECKS
from tests.every_model.sweep import check_type, sweep
from tests.every_model.table import path_of, write_table

MANUAL_PAGE = Path(__file__).parents[2] / "docs" / "supported-models.md"
FEWEST_BUILT = 170


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.every_model", description=__doc__)
    parser.add_argument("types", nargs="*", help="Model types, such as llama. With any, the manual is left as it is.")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--jobs", type=int, default=1, help="Types to check at once, each on one core.")
    parser.add_argument("--timeout", type=float, default=300, help="Seconds after which a type counts as crashed.")
    args = parser.parse_args()
    for name in args.types:
        if name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            parser.error(f"{name} is no causal-LM type.{did_you_mean(name, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)}")
    if args.jobs < 1:
        parser.error("--jobs must be at least 1.")
    return args


def show(result):
    if result.not_built:
        print(f"{result.model_type}: not built: {result.not_built}", flush=True)
        return
    lines = [f"{result.model_type}: {', '.join(path_of(result) or ['not trained'])}"]
    lines += [f"    refused: {cause}" for cause in dict.fromkeys(result.refused.values())]
    lines += [f"    DIFFERENT in {check}: {message}" for check, message in result.different.items()]
    lines += [f"    CRASHED in {check}: {message}" for check, message in result.crashed.items()]
    print("\n".join(lines), flush=True)


def main():
    args = parse_arguments()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    check_type("llama", args.checks)  # So that whatever is imported on first use is imported once, before forking.
    gc.freeze()

    results = []
    for result in sweep(args.types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, args.checks, args.jobs, args.timeout):
        show(result)
        results.append(result)

    built = sum(not result.not_built for result in results)
    refused = sum(bool(result.refused) for result in results)
    different = sum(bool(result.different) for result in results)
    crashed = sum(bool(result.crashed) for result in results)
    print(f"{built} of {len(results)} types built: {refused} refused, {different} different, {crashed} crashed")
    if different or crashed or built < (len(args.types) or FEWEST_BUILT):
        sys.exit(1)
    if not args.types and set(args.checks) == set(CHECKS):
        write_table(MANUAL_PAGE, results)
        print(f"Wrote {MANUAL_PAGE}")


if __name__ == "__main__":
    main()
