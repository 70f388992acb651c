"""Two real processes under DDP."""

import torch
from transformers import TrainingArguments

from hf_pretrain import CausalLMTrainer
from tests.launch import launch
from tests.trainers.decoders import decoder, documents, separate_loss, stepped

NAMES = ["qwen2", "baichuan2-13b", "hybrid"]  # The last runs unpacked, and DDP broadcasts its buffers in every pass.
# One row of one document, and one of four sizes: unpacked, they take unequal numbers of passes.
EXAMPLES = documents([18, 9, 4, 3, 2])


def test_two_processes_equal_separate_documents(tmp_path):
    launch(train_all, tmp_path)
    for name in NAMES:
        expected = decoder(name)
        stepped(expected, separate_loss(expected, EXAMPLES))
        torch.testing.assert_close(torch.load(tmp_path / name), expected.state_dict(), atol=2e-6, rtol=0)


def train(name, folder):
    sgd = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 1, "per_device_train_batch_size": 1}
    args = TrainingArguments(folder, use_cpu=True, ddp_backend="gloo", save_strategy="no", disable_tqdm=True, **sgd)
    trainer = CausalLMTrainer(model=decoder(name), args=args, train_dataset=EXAMPLES, max_length=18)
    trainer.train()
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    trainer.evaluate(EXAMPLES)
    if trainer.is_world_process_zero():
        torch.save(trainer.model.state_dict(), folder / name)


def train_all(folder):
    for name in NAMES:
        train(name, folder)
