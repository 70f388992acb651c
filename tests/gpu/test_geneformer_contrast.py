"""The contrastive loss on a CUDA device."""

import pytest

from tests.gpu.test_geneformer import AWKWARD_LENGTHS, BATCH, BF16, COMPILED, FP16, IN_ORDER, own_waits, pretrainer
from tests.gpu.training import assert_resume_is_exact, assert_update_matches_cpu


@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_update_is_the_cpus_with_no_wait_and_no_new_graph(accumulation, tmp_path):
    build = pretrainer(lengths=AWKWARD_LENGTHS[:8], contrastive_weight=0.1)
    settings = {"max_steps": 4 // accumulation, "gradient_accumulation_steps": accumulation, "learning_rate": 0.002}
    first, *later = assert_update_matches_cpu(build, tmp_path, **settings, **FP16, **COMPILED, **IN_ORDER).steps
    assert first.graphs.total() == 2
    for step in later:
        assert not step.graphs + step.graph_breaks + step.recompiles
        assert not own_waits(step) and not step.uploads


def test_a_resume_with_dropout_is_exact(tmp_path):
    build = pretrainer(0.1, contrastive_weight=1.0)
    assert_resume_is_exact(build, tmp_path, gradient_accumulation_steps=2, **BF16, **BATCH)
