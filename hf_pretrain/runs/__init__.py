"""Helpers for writing a recipe. The modules `text`, `cells`, `ppo` and `grpo` add those for one kind of recipe."""

from hf_pretrain.data.rows import data_seed
from hf_pretrain.distributed.fsdp_building import built_in_shards
from hf_pretrain.distributed.launching import global_batch_size
from hf_pretrain.distributed.processes import first_process_first
from hf_pretrain.runs.arguments import RecipeOptions, parse_arguments
from hf_pretrain.runs.budget import BudgetOptions
from hf_pretrain.runs.lora import LoraOptions, with_lora
from hf_pretrain.runs.run import Run
from hf_pretrain.runs.starting_point import fit_max_length, load_model_and_tokenizer, new_model
from hf_pretrain.runs.vocabulary import tokenizer_of_run

__all__ = [
    "BudgetOptions",
    "LoraOptions",
    "RecipeOptions",
    "Run",
    "built_in_shards",
    "data_seed",
    "first_process_first",
    "fit_max_length",
    "global_batch_size",
    "load_model_and_tokenizer",
    "new_model",
    "parse_arguments",
    "tokenizer_of_run",
    "with_lora",
]
