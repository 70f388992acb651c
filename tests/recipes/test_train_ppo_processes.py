import pytest
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BertConfig

from hf_pretrain import CharTokenizer, classifier_reward
from hf_pretrain.recipes.train_ppo import main
from tests.launch import launch, launched_arguments

pytest.importorskip("deepspeed")


def loads_whole(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    return not any(report.values()) and all(weight.isfinite().all() for weight in model.parameters())


def test_tensor_parallel_processes_count_as_one_replica(tmp_path, history):
    flags = "--config ppo-throughput-tiny --tensor_parallel_size 2 --num_prompts 16 --seq_length 18"
    launch(main, [*flags.split(), "--output_dir", str(tmp_path / "run")])
    assert history("run", "step")[-1] == 16 // 8
    assert loads_whole(tmp_path / "run")


def score_under_zero3(folder):
    _alive = launched_arguments(folder / "unused", deepspeed="zero3")  # transformers holds it weakly.
    scores = classifier_reward(folder)(["ab", "ba"])
    return scores, hasattr(next(AutoModelForSequenceClassification.from_pretrained(folder).parameters()), "ds_id")


def test_zero3_leaves_the_classifier_whole_and_still_shards_the_next_model(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = BertConfig(vocab_size=5, num_labels=1, initializer_range=0.5, **sizes)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    CharTokenizer.from_text("ab").save_pretrained(tmp_path)
    expected = pytest.approx(classifier_reward(tmp_path)(["ab", "ba"]))
    assert launch(score_under_zero3, tmp_path) == [(expected, True)] * 2
