"""Reads the text tables that come with counts: genes, barcodes, and gene names with their ids."""

from hf_pretrain.files.guesswork import guess_gene_file_encoding as find_encoding  # noqa: F401
from hf_pretrain.files.guesswork import read_gene_table as read_rows  # noqa: F401
