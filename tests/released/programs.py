"""What both the release and today's code are given to do, in a folder that holds the files they name."""

import cProfile
import runpy
import shlex
from pathlib import Path
from unittest import mock

import torch
from transformers import TrainingArguments
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from hf_pretrain import CausalLMTrainer
from hf_pretrain.data.text import Corpus, LongText, cache

HALFWAY = 3
# With Adam's usual epsilon, a gradient that is only rounding error moves its weight as far as a real one does.
_EVERY_RUN = (
    "--use_cpu --max_steps 6 --learning_rate 0.01 --adam_epsilon 1e-4 --warmup_steps 1 --weight_decay 0.1 "
    "--per_device_train_batch_size 4 --eval_steps 3 --disable_tqdm true"
)
_DECODER = "--hidden_size 8 --intermediate_size 16 --num_attention_heads 2 --max_length 32"
RUNS = {
    "rwkv": "pretrain_rwkv --data book.txt --hidden_size 8 --max_length 16 --head_qk_dim 4 --l2_wrap",
    "baichuan": f"pretrain_baichuan {_DECODER} --data book.txt --tokenizer_path pieces --gradient_accumulation_steps 2",
    "streamed": f"pretrain_baichuan {_DECODER} --data book.txt chats.jsonl --tokenizer_path pieces --streaming "
    "--position_embedding alibi --norm_head --z_loss_weight 0.001",
    # The release ignored this file's loss masks and boundaries, and kept the second BOS of the chats.
    "open-llama": f"pretrain_open_llama {_DECODER} --data masked.jsonl chats.jsonl --tokenizer_path pieces",
    "geneformer": "pretrain_geneformer --data cells --hidden_size 8 --intermediate_size 16 --max_length 32 "
    "--dropout 0.1",
    "classifier": "classify_cells --data cells --model_name_or_path finished/geneformer",
    # Four steps to a round: it stops with responses still to train on, and samples again after resuming.
    "ppo": "train_ppo --model_name_or_path finished/baichuan --prompts prompts.txt --reward_fn rewards.py:vowels "
    "--num_rollouts 8 --chunk_size 8 --ppo_epochs 2 --max_new_tokens 6 --init_kl_coef 0.2 --target 1 --horizon 20 "
    "--scale_reward running",
}
DECODERS = {
    "rwkv": "modeling_rwkv4.Rwkv4ForCausalLM",
    "baichuan": "modeling_baichuan.BaichuanForCausalLM",
    "streamed": "modeling_baichuan.BaichuanForCausalLM",
    "open-llama": "modeling_open_llama.OpenLlamaForCausalLM",
}
TOKENIZERS = ["finished/rwkv", "pieces"]
TEXT = "Seven  cats met 12 crows\nin the café."
INPUT_IDS = torch.tensor([[5, 9, 4, 9, 17, 3, 12, 5]])
EMBED_CELLS = ["embed-cells", "finished/classifier", "cells", "--device", "cpu", "--output"]
_KERNELS = {"wkv", "mix_tokens", "squared_relu", "document_attention", "linear_cross_entropy"}


def run_recipe(recipes, run, output_dir, *more_flags):
    recipe, *flags = shlex.split(RUNS[run])
    argv = [recipe, *shlex.split(_EVERY_RUN), *flags, "--output_dir", output_dir, *more_flags]
    with (
        mock.patch("sys.argv", argv),
        # A stream must read on from its saved place, and a block of the usual size would outlast the run.
        mock.patch.multiple("hf_pretrain.data.text.blocks", _ROWS_IN_A_BLOCK=4, _FEWEST_TOKENS_IN_A_BLOCK=0),
        mock.patch("hf_pretrain.trainers.run._SAMPLE_TOKENS", 2),
        mock.patch("hf_pretrain.trainers.curves.draw_curves", lambda history, path: path.touch()),
    ):
        runpy.run_path(str(Path(recipes, f"{recipe}.py")), run_name="__main__")


def remote_model(run):
    """The model as the code in its own folder builds it. The Auto classes would prefer the installed one."""
    folder = f"finished/{run}"
    return get_class_from_dynamic_module(DECODERS[run], folder).from_pretrained(folder)


def training_step(model):
    """The loss of a step on packed documents, and the functions of `hf_pretrain.ops` that it calls."""
    documents = [{"input_ids": INPUT_IDS[0, start:].tolist()} for start in range(6)]
    args = TrainingArguments("step", max_steps=1, learning_rate=0, use_cpu=True, save_strategy="no", disable_tqdm=True)
    trainer = CausalLMTrainer(model, args, train_dataset=documents, max_length=16)
    with mock.patch("hf_pretrain.trainers.curves.draw_curves"):
        trainer.train()  # The first step also calls the kernels that it tries and rejects.
        with cProfile.Profile() as profile:
            loss = trainer.train().training_loss
    called = [entry.code for entry in profile.getstats() if not isinstance(entry.code, str)]
    kernels = {code.co_name for code in called if "ops" in Path(code.co_filename).parts} & _KERNELS
    return {"loss": loss, "kernels": sorted(kernels)}


def cached_tokens(characters, pieces):
    """The digests of a corpus and a long text, through the token cache.

    An entry's key has its files' paths and times and its tokenizer's source, so stand-ins take their place.
    """
    with (
        mock.patch.object(cache, "file_stamps", lambda files: [(path.name, path.stat().st_size) for path in files]),
        mock.patch.object(cache, "tokenizer_stamp", len),
    ):
        documents = Corpus("book.txt").tokenize(pieces, workers=1)
        first = documents.read([0], [0], [documents.lengths[0]])[0].input_ids.tolist()
        long_text = LongText("book.txt").tokenize(characters)
    return {"documents": [documents.digest, documents.num_tokens, *first], "text": [long_text.digest, len(long_text)]}
