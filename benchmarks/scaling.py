"""Does each launcher, with each way of sharding, end on the weights of one process?

    python -m benchmarks.scaling --data FILE [--launchers accelerate ...] [--engines zero3 ...]

This runs the commands of docs/scaling.md with two processes, which meet on the loopback interface. The offload forms
compile DeepSpeed's Adam on first use.
"""

import argparse
import itertools
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file

ROOT = Path(__file__).parents[1]
ENGINES = ["ddp", *sorted(path.stem for path in (ROOT / "ds_configs").glob("*.json"))]
LAUNCHERS = ["accelerate", "two-machines", "deepspeed"]
TOLERANCE = 1e-5
# With so large an epsilon, Adam's steps show a gradient of the wrong size, and do not magnify rounding.
SETTINGS = "--max_steps 4 --eval_steps 2 --adam_epsilon 0.01 --max_length 64 --norm_head true --num_hidden_layers 1"


def launcher_commands(launcher: str, folder: Path) -> list[list[str]]:
    """What stands before the script, on each machine."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address, port = server.getsockname()
    if launcher == "deepspeed":  # It counts a CPU as one device, unless a hostfile says otherwise.
        (hostfile := folder / "hostfile").write_text("localhost slots=2\n")
        options = f"--no_ssh --node_rank 0 --master_addr {address} --master_port {port}"
        return [[sys.executable, "-m", "deepspeed.launcher.runner", "--hostfile", str(hostfile), *options.split()]]
    accelerate = [sys.executable, "-m", "accelerate.commands.launch"]
    accelerate += f"--num_processes 2 --main_process_ip {address} --main_process_port {port} --config_file".split()
    if launcher == "accelerate":
        return [[*accelerate, str(ROOT / "ds_configs/one_machine.yaml")]]
    return [[*accelerate, str(ROOT / "ds_configs/several_machines.yaml"), "--machine_rank", rank] for rank in "01"]


def train(commands: list[list[str]], output_dir: Path, flags: list[str]) -> None:
    script = [str(ROOT / "recipes/pretrain_baichuan.py"), *SETTINGS.split(), *flags, "--output_dir", str(output_dir)]
    environment = {"GLOO_SOCKET_IFNAME": "lo"} | os.environ
    with (path := output_dir.with_suffix(".log")).open("w") as log:
        machines = [subprocess.Popen(line + script, env=environment, stdout=log, stderr=log) for line in commands]
        statuses = [machine.wait() for machine in machines]
    if any(statuses):
        raise SystemExit(path.read_text())


def largest_difference(first: Path, second: Path) -> float:
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (first, second))
    return max(float((ours[name] - theirs[name]).abs().max()) for name in ours | theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", nargs="+", help="By default, the recipe's own text.")
    parser.add_argument("--launchers", nargs="+", choices=LAUNCHERS, default=LAUNCHERS)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--every_pair", action="store_true", help="By default the launchers take the engines in turn.")
    parser.add_argument("--output_dir", type=Path, help="Keep the runs and their logs here.")
    args = parser.parse_args()
    turns = zip(itertools.cycle(args.launchers), args.engines)
    pairs = itertools.product(args.launchers, args.engines) if args.every_pair else turns

    with tempfile.TemporaryDirectory() as temporary:
        (folder := args.output_dir or Path(temporary)).mkdir(parents=True, exist_ok=True)
        flags = ["--data", *args.data] if args.data else []
        train([[sys.executable]], folder / "start", flags)
        flags += ["--model_name_or_path", str(folder / "start"), "--per_device_train_batch_size"]
        train([[sys.executable]], folder / "one", [*flags, "4"])
        print(f"Training moved a weight by up to {largest_difference(folder / 'start', folder / 'one'):.1e}.\n")
        print("| launcher | engine | largest difference from one process |\n|---|---|---|")
        worst = 0.0
        for launcher, engine in pairs:
            sharing = [
                "4" if engine == "tensor_parallel" else "2",
                *([] if engine == "ddp" else ["--deepspeed", engine]),
            ]
            train(launcher_commands(launcher, folder), run := folder / f"{launcher}-{engine}", flags + sharing)
            worst = max(worst, difference := largest_difference(run, folder / "one"))
            print(f"| {launcher} | {engine} | {difference:.1e} |", flush=True)
    if worst > TOLERANCE:
        raise SystemExit(f"A difference is above {TOLERANCE}.")


if __name__ == "__main__":
    main()
