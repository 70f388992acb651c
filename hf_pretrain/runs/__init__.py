"""What a recipe needs around a trainer. `text`, `cells` and `ppo` add what their own recipes share."""

from hf_pretrain.data.rows import data_seed
from hf_pretrain.distributed.launching import global_batch_size
from hf_pretrain.distributed.processes import first_process_first
from hf_pretrain.runs.arguments import RecipeOptions, parse_arguments
from hf_pretrain.runs.run import Run
from hf_pretrain.runs.starting_point import load_starting_point

__all__ = [
    "RecipeOptions",
    "Run",
    "data_seed",
    "first_process_first",
    "global_batch_size",
    "load_starting_point",
    "parse_arguments",
]
