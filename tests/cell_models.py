"""Small models with random weights, for the study in `count_files`."""

import torch
from transformers import BertConfig, BertForMaskedLM

from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from tests.data.cells.count_files import GENES, MEDIANS, VOCABULARY

V2 = GeneVocabulary.load({token: at for at, token in enumerate(["<pad>", "<mask>", "<cls>", "<eos>", *GENES])}, MEDIANS)


def bert(model_class=BertForMaskedLM, vocabulary=VOCABULARY, **changes):
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 16, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    torch.manual_seed(0)
    return model_class(BertConfig(vocab_size=len(vocabulary), initializer_range=0.5, **sizes | changes)).eval()


def saved_bert(folder="model", model_class=BertForMaskedLM, vocabulary=VOCABULARY, **changes):
    model = bert(model_class, vocabulary, **changes)
    model.save_pretrained(folder)
    vocabulary.save(folder)
    return model
