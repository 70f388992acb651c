"""Runs every task of `hf-pretrain tokenize` on one of datatrove's executors: on this machine, or as a Slurm array."""

import argparse
import functools
import re
import shlex
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hf_pretrain.cli import Parser, tokenize
from hf_pretrain.errors import InputError, check_range, exit_on_input_error, notify_once


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    tokenize.add_job_arguments(parser)
    add = parser.add_argument_group("executor").add_argument
    add("--executor", choices=["local", "slurm"], default="local", help="where the tasks run (default: local)")
    add("--parallel", type=int, help="most tasks at once (default: 1 on this machine, and all on Slurm)")
    add("--logging_dir", metavar="DIR", type=Path, default="logs", help="for datatrove's logs (default: logs)")
    add = parser.add_argument_group("Slurm").add_argument
    slurm = [
        add("--partition", help="the partition to submit to"),
        add("--account", help="the account to charge"),
        add("--qos", help="the quality of service"),
        add("--time", default="4:00:00", help="time limit of each task (default: 4:00:00)"),
        add("--cpus_per_task", type=int, default=8, help="cores for each task (default: 8)"),
        add("--mem_per_cpu_gb", type=int, default=2, help="memory for each core (default: 2)"),
    ]
    args = parser.parse_args(argv)
    for flag in slurm:
        if args.executor != "slurm" and getattr(args, flag.dest) != flag.default:
            notify_once(f"{flag.dest} has no effect without --executor slurm. The tasks run on this machine.")
    return args


def step(args: argparse.Namespace, _documents: None, rank: int, world_size: int) -> None:
    """The pipeline's only step. It imports what it needs, since it is pickled without this script's globals."""
    import copy

    from hf_pretrain.cli.tokenize import run

    args = copy.copy(args)
    args.task, args.num_tasks = rank, world_size
    run(args)


def run_on_slurm(args: argparse.Namespace, job: dict[str, Any]) -> None:
    from datatrove.executor import SlurmPipelineExecutor

    if not args.partition:
        raise InputError("--executor slurm needs --partition.")
    # datatrove writes these into a shell script without quotes. All other flags reach the tasks in a pickle.
    words = {name: getattr(args, name) for name in ("partition", "account", "qos", "time")}
    for name, word in (words | {"logging_dir": job["logging_dir"]}).items():
        if word is not None and not re.fullmatch(r"[\w/.,:+@-]+", word):
            raise InputError(f"--{name} {word!r} goes into a Slurm script. Use only letters, digits and /.,:+@-_.")
    if shutil.which("sbatch") is None:
        raise InputError("sbatch is not on the PATH. Run this on a Slurm cluster, or use --executor local.")
    executor = SlurmPipelineExecutor(
        **job,
        workers=args.parallel or -1,
        job_name="tokenize",
        partition=args.partition,
        qos=args.qos,
        time=args.time,
        cpus_per_task=args.cpus_per_task,
        mem_per_cpu_gb=args.mem_per_cpu_gb,
        sbatch_args={"account": args.account} if args.account else None,
        srun_args={"cpus-per-task": args.cpus_per_task},
        env_command=f'export PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"',
    )
    try:
        executor.run()
    except subprocess.CalledProcessError:
        raise InputError("sbatch refused the job, for the reason that it gives above.") from None


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    for name in ("num_tasks", "parallel", "cpus_per_task", "mem_per_cpu_gb"):
        if getattr(args, name) is not None:
            check_range(name, getattr(args, name), at_least=1)
    try:
        from datatrove.executor import LocalPipelineExecutor
    except ImportError:
        raise InputError("This recipe needs datatrove: pip install 'hf_pretrain[datatrove]'.") from None
    tokenize.prepare(args)  # A mistake should show here, and not in a thousand logs.

    # Each launch has its own logs. datatrove would skip the tasks that they mark as done, even for other data.
    logs = args.logging_dir.expanduser().resolve() / f"tokenize-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    if logs.is_relative_to(args.output.expanduser().resolve()):
        raise InputError(f"--logging_dir {args.logging_dir} lies inside --output. Choose another place.")
    job = {"pipeline": [functools.partial(step, args)], "tasks": args.num_tasks, "logging_dir": str(logs)}
    if args.executor == "slurm":
        run_on_slurm(args, job)
    else:
        LocalPipelineExecutor(**job, workers=args.parallel or 1).run()


if __name__ == "__main__":
    main()
