"""Subclasses of the Hugging Face Trainer, and what a recipe needs around one."""

from hf_pretrain.trainers.arguments import RecipeOptions, parse_arguments
from hf_pretrain.trainers.run import Run
from hf_pretrain.trainers.starting_point import load_starting_point

__all__ = ["RecipeOptions", "Run", "load_starting_point", "parse_arguments"]
