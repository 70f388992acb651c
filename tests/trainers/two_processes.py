"""What `test_two_processes` runs in each of its processes."""

import datasets
import pytest
from transformers import TrainingArguments

from hf_pretrain import CausalLMTrainer
from hf_pretrain.data.text.documents import Documents
from tests.fastpaths.test_expert_load import plain_balance
from tests.trainers.decoders import (
    assert_same_weights,
    decoder,
    documents,
    logged,
    separate_loss,
    separate_nats,
    stepped,
)


def trainer_for(folder, dataset, **changes):
    settings = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    args = TrainingArguments(folder, use_cpu=True, logging_steps=1, disable_tqdm=True, **settings | changes)
    assert args.world_size == 2
    return CausalLMTrainer(model=decoder("llama"), args=args, train_dataset=dataset, max_length=16)


def two_equal_one(folder):
    examples = documents([16, 3, 9, 16, 2, 14, 15])
    trainer = trainer_for(folder, examples, max_steps=1, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    expected = decoder("llama")
    assert trainer.evaluate(examples)["eval_loss"] == pytest.approx(separate_nats(expected, examples) / 68, rel=1e-5)
    trainer.train()
    assert_same_weights(trainer.model, stepped(expected, separate_loss(expected, examples)))


def sources_and_experts_add_up_over_processes(folder):
    model, examples = decoder("mixtral"), documents([16, 16, 16, 5, 16])
    corpus = Documents(examples)
    corpus.source_sizes = {"first": 3, "second": 2}
    args = trainer_for(folder, examples, max_steps=1, per_device_train_batch_size=3, per_device_eval_batch_size=2).args
    trainer = CausalLMTrainer(model=model, args=args, train_dataset=examples, max_length=16)
    metrics = trainer.evaluate(corpus)  # The second process gets no row of the second source.
    for name, part, labels in ("", examples, 64), ("first_", examples[:3], 45), ("second_", examples[3:], 19):
        assert metrics[f"eval_{name}loss"] == pytest.approx(separate_nats(model, part) / labels, rel=1e-5)
    imbalance, _ = plain_balance(model, examples)
    trainer.train()
    assert logged(trainer, "expert_imbalance") == [pytest.approx(imbalance)]


def uneven_shards_take_the_same_steps_and_resume(folder):
    def stream():
        shards = [documents([16] * 3), documents([16] * 5, seed=1)]
        return datasets.IterableDataset.from_generator(
            lambda shards: (example for shard in shards for example in shard), gen_kwargs={"shards": shards}
        )

    settings = {"max_steps": 7, "per_device_train_batch_size": 1, "save_steps": 4}
    unbroken = trainer_for(folder, stream(), **settings)
    unbroken.train()
    assert logged(unbroken, "num_input_tokens_seen")[:7] == [16 * rows for rows in (2, 4, 6, 7, 8, 10, 12)]
    resumed = trainer_for(folder, stream(), **settings)
    resumed.train(f"{folder}/checkpoint-4")
    assert_same_weights(resumed.model, unbroken.model, atol=0)
    resumed.end()


def check(folder):
    two_equal_one(folder)
    sources_and_experts_add_up_over_processes(folder)
    uneven_shards_take_the_same_steps_and_resume(folder)
