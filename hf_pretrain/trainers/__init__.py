"""Subclasses of the Hugging Face Trainer, and what a recipe needs around one."""

from hf_pretrain.trainers.arguments import RecipeOptions, parse_arguments
from hf_pretrain.trainers.geneformer.recipe import CellOptions, cell_model, load_cells
from hf_pretrain.trainers.geneformer.splits import hold_out_cells, label_cells
from hf_pretrain.trainers.launching import first_process_first
from hf_pretrain.trainers.run import Run
from hf_pretrain.trainers.samples import SampleGeneration
from hf_pretrain.trainers.starting_point import load_starting_point
from hf_pretrain.trainers.text_recipe import DecoderOptions, TextData, load_text, new_config

__all__ = [
    "CellOptions",
    "DecoderOptions",
    "RecipeOptions",
    "Run",
    "SampleGeneration",
    "TextData",
    "cell_model",
    "first_process_first",
    "hold_out_cells",
    "label_cells",
    "load_cells",
    "load_starting_point",
    "load_text",
    "new_config",
    "parse_arguments",
]
