"""What `hf-pretrain plan` counts for a cell model."""

from transformers import AutoModelForMaskedLM, PreTrainedConfig

from hf_pretrain.runs.planning.job import Job, Settings, sized_config

MASKED_SHARE = 0.15
_V1_GENES, _V2_GENES = 25426, 20275  # Geneformer's vocabularies.


class MaskedJob(Job):
    """Masked-LM training on cells."""

    auto_class = AutoModelForMaskedLM
    is_causal = False
    notes = ("Every cell counts as full length here, so tokens, FLOPs and activations are upper limits.",)

    @property
    def scored_share(self) -> float:
        return self.settings.get("mlm_probability", MASKED_SHARE)

    @classmethod
    def new_config(cls, recipe: str, settings: Settings) -> PreTrainedConfig:
        genes = _V2_GENES if settings.get("cls_and_eos") else _V1_GENES
        return sized_config("bert", settings, genes, max_position_embeddings=settings["max_length"])
