"""What tells one run's starting point from another's."""

from hf_pretrain.runs.record import digest_of_weights


def test_checkpoints_that_hold_only_shards_are_told_apart_by_them(tmp_path):
    for name, weights in ("one", b"1"), ("copy", b"1"), ("other", b"2"):
        (tmp_path / name / "pytorch_model_fsdp_0").mkdir(parents=True)
        (tmp_path / name / "pytorch_model_fsdp_0/__0_0.distcp").write_bytes(weights)
        (tmp_path / name / "rng_state_0.pth").write_bytes(b"the same in any run without dropout")
    one, copy, other = (digest_of_weights(str(tmp_path / name)) for name in ("one", "copy", "other"))
    assert one == copy != other
