"""Tiny models and cells, and perturbation by its definition: one sequence at a time, through the stock model."""

import numpy as np
import torch
import torch.nn.functional as F
from datasets import Dataset
from transformers import BertConfig, BertForMaskedLM

from hf_pretrain.data.cells.vocabulary import number_tokens

GENES = [f"ENSG{number:011}" for number in range(30)]
POSITIONS = 14


class Study:
    """A V1 or V2 model with random weights. Its cells fill every position, all but one, two or three, or few."""

    def __init__(self, version, head=BertForMaskedLM):
        self.is_v2 = version == "v2"
        self.dictionary = number_tokens(GENES, self.is_v2)
        self.room = POSITIONS - 2 * self.is_v2
        shape = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
        torch.manual_seed(0)
        self.model = head(BertConfig(vocab_size=len(self.dictionary), max_position_embeddings=POSITIONS, **shape))
        with torch.no_grad():
            for weight in self.model.parameters():
                weight.add_(torch.randn_like(weight) * 0.3)
        random = np.random.default_rng(0)
        lengths = [5, self.room, self.room - 1, 2, self.room - 2, self.room - 3, 5, 7]
        self.genes = [[GENES[at] for at in random.permutation(16)[:length]] for length in lengths]
        self.cells = self.dataset(self.genes, state=["a", "b"] * 4, cell_name=[f"cell {at}" for at in range(8)])

    def dataset(self, cells, **attributes):
        return Dataset.from_dict({"input_ids": [self.tokens(genes) for genes in cells], **attributes})

    def tokens(self, genes):
        return [self.dictionary[name] for name in (["<cls>", *genes, "<eos>"] if self.is_v2 else genes)]

    @torch.no_grad()
    def embed(self, genes, layer=-1):
        """The cell's vector, and each gene's state."""
        outputs = self.model.eval()(torch.tensor([self.tokens(genes)]), output_hidden_states=True)
        states = outputs.hidden_states[layer - 1][0].double()
        return states[0] if self.is_v2 else states.mean(0), dict(zip(genes, states[int(self.is_v2) :], strict=False))

    def perturb(self, cell, perturbation, genes, states=None, layer=-1):
        """The scores of one perturbation of one cell, and the gene cosines."""
        edited = [gene for gene in cell if gene not in genes]
        if perturbation == "overexpress":
            edited = [*genes, *edited][: self.room]
            cell = [gene for gene in cell if gene in edited]
        (before, old), (after, new) = self.embed(cell, layer), self.embed(edited, layer)
        by_gene = {gene: cosine(old[gene], new[gene]) for gene in edited if gene not in genes}
        if states is None:
            return {"cosine": cosine(before, after) if self.is_v2 else np.mean(list(by_gene.values()))}, by_gene
        return {f"shift_to_{name}": cosine(after, to) - cosine(before, to) for name, to in states.items()}, by_gene


def cosine(first, second):
    return F.cosine_similarity(first, torch.as_tensor(second), dim=0).item()
