"""Subclasses of the Hugging Face Trainer, and what a recipe needs around one."""

from hf_pretrain.trainers.arguments import RecipeOptions, parse_arguments
from hf_pretrain.trainers.launching import first_process_first
from hf_pretrain.trainers.run import Run
from hf_pretrain.trainers.samples import SampleGeneration
from hf_pretrain.trainers.starting_point import load_starting_point
from hf_pretrain.trainers.text_recipe import DecoderOptions, TextData, load_text, new_config

__all__ = [
    "DecoderOptions",
    "RecipeOptions",
    "Run",
    "SampleGeneration",
    "TextData",
    "first_process_first",
    "load_starting_point",
    "load_text",
    "new_config",
    "parse_arguments",
]
