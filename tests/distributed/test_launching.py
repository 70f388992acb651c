import functools
import os

import pytest
import torch.distributed as dist

from hf_pretrain.all_processes import from_each_process, is_raised_everywhere
from hf_pretrain.distributed.launching import prepare_launch
from hf_pretrain.distributed.processes import ProcessGroup, first_process_first
from hf_pretrain.errors import InputError
from hf_pretrain.files.checkpoints import WriteFailed
from tests.launch import launch, launched_arguments


def test_slurm_tasks_that_do_not_know_of_each_other_are_refused(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.raises(InputError, match="srun started 4 tasks"):
        prepare_launch({})
    monkeypatch.setenv("WORLD_SIZE", "1")
    prepare_launch({})


def fail_on(rank, folder):
    launched_arguments(folder)
    with pytest.raises(InputError) as error, first_process_first():
        if os.environ["RANK"] == rank:
            raise InputError(f"a mistake on {rank}")
    return str(error.value)


@pytest.mark.parametrize("rank", "01")
def test_a_mistake_in_any_process_is_raised_in_all(rank, tmp_path):
    assert launch(fail_on, rank, tmp_path) == [f"a mistake on {rank}"] * 2


def share_results_and_errors(folder):
    class UsersOwn(WriteFailed):  # A local class cannot be pickled.
        pass

    def fail_on_the_second(kind):
        if processes.process == 1:
            raise kind("no room")

    args, raised = launched_arguments(folder), []
    processes = ProcessGroup(args.device, args.process_index, size=2, replicas=2)
    for kind in UsersOwn, KeyError:
        with pytest.raises(Exception, match="no room") as error:
            processes.once_in_replica(functools.partial(fail_on_the_second, kind))
        raised.append((error.type.__name__, is_raised_everywhere(error.value)))
    ranks = from_each_process(dist.get_rank, dist.group.WORLD)
    return raised, processes.once(lambda: processes.process + 7), ranks


def test_processes_share_results_and_the_kind_of_an_error(tmp_path):
    assert launch(share_results_and_errors, tmp_path) == [
        ([("WriteFailed", True), ("RuntimeError", True)], 7, [0, 1]),
        ([("UsersOwn", True), ("KeyError", True)], 7, [0, 1]),
    ]


def through_accelerates_own_settings(folder):
    """As the original Open-Llama's files for accelerate have it."""
    fields = {
        "ZERO_STAGE": "3",
        "OFFLOAD_OPTIMIZER_DEVICE": "none",
        "OFFLOAD_PARAM_DEVICE": "none",
        "ZERO3_INIT": "true",
    }
    os.environ.update({f"ACCELERATE_DEEPSPEED_{name}": value for name, value in fields.items()})
    os.environ.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_MIXED_PRECISION="bf16")
    os.environ.update(ACCELERATE_GRADIENT_CLIPPING="0.5", ACCELERATE_CONFIG_DS_FIELDS="zero_stage,gradient_clipping")
    args = launched_arguments(folder, gradient_accumulation_steps=3)
    config = args.deepspeed_plugin.deepspeed_config
    return args.deepspeed_plugin.zero_stage, args.bf16, args.max_grad_norm, config["gradient_accumulation_steps"]


def test_deepspeed_may_be_turned_on_in_accelerates_file(tmp_path):
    pytest.importorskip("deepspeed")
    assert launch(through_accelerates_own_settings, tmp_path) == [(3, True, 0.5, 3)] * 2
