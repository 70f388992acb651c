"""accelerate launch recipes/pretrain_rwkv.py [--config PRESET_OR_YAML] --data FILE... [TrainingArguments flags]"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from transformers.hf_argparser import HfArg

from hf_pretrain import CausalLMTrainer, CharTokenizer, Rwkv4Config
from hf_pretrain.data.text import ConsecutiveWindows, LongText, RandomWindows, demo_text, notify_of_overlap
from hf_pretrain.errors import exit_on_input_error, notify_once
from hf_pretrain.runs import (
    BudgetOptions,
    LoraOptions,
    Run,
    data_seed,
    first_process_first,
    fit_max_length,
    global_batch_size,
    load_model_and_tokenizer,
    new_model,
    parse_arguments,
    tokenizer_of_run,
    with_lora,
)
from hf_pretrain.runs.text import began_with_legacy_files

WARMUP_STEPS_WHEN_CONTINUING = 50  # Saved weights come without Adam's moments.


@dataclass
class Options(LoraOptions, BudgetOptions):
    """Pretrain RWKV-4 on random windows of one long text."""

    data: list[str] | None = HfArg(default=None, help="Text or token files, folders or globs, joined in order.")
    eval_data: list[str] | None = HfArg(default=None, help="Text to evaluate on. By default, the last 1%% of --data.")
    encoding: str | None = HfArg(default=None, help="Text encoding, if not UTF-8 or UTF-16, such as cp1252.")
    tokenizer_path: str | None = HfArg(default=None, help="Tokenizer file, folder or Hub name. By default, characters.")
    max_length: int = HfArg(default=64, help="Tokens in each training window.")
    num_hidden_layers: int = HfArg(default=2, help="Layers in a new model.")
    hidden_size: int = HfArg(default=128, help="Hidden size of a new model.")
    head_qk_dim: int = HfArg(default=0, help="Width of the headQK copying head, or 0 for none.")
    ffn_pre: bool = HfArg(default=False, help="Replace the first layer's time-mix with a channel-mix.")
    l2_wrap: bool = HfArg(default=False, help="Add RWKV's penalty that pulls the largest logit towards zero.")
    final_learning_rate: float | None = HfArg(
        default=None, help="Learning rate at the end of an exponential decay. By default, --learning_rate / 10."
    )
    samples_per_epoch: int | None = HfArg(default=None, help="Windows per epoch. By default, as many as the text has.")
    save_every_epochs: int | None = HfArg(default=None, help="Epochs between checkpoints, in place of --save_steps.")
    prompt: str = HfArg(default="", help="Prompt for the sample that is printed after training.")
    token_dtype: str | None = HfArg(default=None, kw_only=True, help="Type of the ids in a bare .bin, such as uint16.")

    architecture = ("num_hidden_layers", "hidden_size", "head_qk_dim", "ffn_pre", "l2_wrap")
    positive = ("max_length", "num_hidden_layers", "hidden_size", "samples_per_epoch", "save_every_epochs")
    not_negative = ("head_qk_dim",)
    inputs = (*BudgetOptions.inputs, "data", "eval_data", "tokenizer_path")
    incidental = ("encoding", "token_dtype", "save_every_epochs", "prompt")
    mutually_exclusive = (
        ("final_learning_rate", "lr_scheduler_type"),
        ("save_every_epochs", "save_steps"),
        ("save_every_epochs", "save_strategy"),
    )
    help_groups: ClassVar = {
        "Data": ("data", "eval_data", "encoding", "tokenizer_path", "max_length", "samples_per_epoch"),
        "Model": ("num_hidden_layers", "hidden_size", "head_qk_dim"),
        "Run": ("final_learning_rate", "save_every_epochs", "prompt"),
    }


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    options, args = parse_arguments(Options, recipe="pretrain_rwkv", default_config="rwkv-tiny", argv=argv)
    if options.final_learning_rate and "final_learning_rate" not in options.chosen:
        options.final_learning_rate = args.learning_rate / 10
    legacy_files = began_with_legacy_files(options, args)
    read = partial(LongText, encoding=options.encoding, token_dtype=options.token_dtype, legacy_files=legacy_files)
    text = read(options.data or demo_text())
    eval_text = read(options.eval_data) if options.eval_data else None
    tokenizer_path = options.tokenizer_path
    if text.tokenizer_path and not (tokenizer_path or options.model_name_or_path):
        tokenizer_path = str(text.tokenizer_path)
    model, tokenizer = load_model_and_tokenizer(options, tokenizer_path, adjustable=["l2_wrap"])
    options.max_length = fit_max_length(options, model)
    with first_process_first():
        if tokenizer is None:
            tokenizer = CharTokenizer.from_text(part.characters() for part in (text, eval_text) if part)
        tokenizer = tokenizer_of_run(options, args, tokenizer)
        tokens = text.tokenize(tokenizer)
        held_out = eval_text.tokenize(tokenizer) if eval_text else None

    if eval_text:
        notify_of_overlap(text.files, eval_text.files)
    elif args.eval_strategy != "no" or args.eval_on_start:
        tokens, held_out = tokens.hold_out()
    windows_per_step = global_batch_size(args)
    steps_per_epoch = max(1, (options.samples_per_epoch or len(tokens) // options.max_length) // windows_per_step)
    train_windows = RandomWindows(tokens, options.max_length, steps_per_epoch * windows_per_step, data_seed(args))
    eval_windows = None if held_out is None else ConsecutiveWindows(held_out, options.max_length)
    if options.save_every_epochs:
        args.save_steps = options.save_every_epochs * steps_per_epoch

    if model is None:
        config = Rwkv4Config(
            vocab_size=len(tokenizer),
            context_length=options.max_length,
            pad_token_id=tokenizer.pad_token_id,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
            **{name: getattr(options, name) for name in options.architecture},
        )
        model = new_model(config)
    elif "warmup_steps" not in options.chosen:
        notify_once(f"Continuing from saved weights, with a warm-up of {WARMUP_STEPS_WHEN_CONTINUING} steps.")
        args.warmup_steps = WARMUP_STEPS_WHEN_CONTINUING

    fingerprints = {"data": tokens.digest, "training tokens": len(tokens), "vocabulary": len(tokenizer)}
    run = Run(args, options, fingerprints | {"legacy_files": legacy_files})
    if run.finished:
        return
    trainer = CausalLMTrainer(
        model=with_lora(model, options),
        args=args,
        train_dataset=train_windows,
        eval_dataset=eval_windows,
        processing_class=tokenizer,
        final_learning_rate=options.final_learning_rate,
        muon=options.muon,
    )
    run.train(trainer)
    run.show_sample(trainer.model, tokenizer, options.prompt)


if __name__ == "__main__":
    main()
