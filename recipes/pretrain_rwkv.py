"""accelerate launch recipes/pretrain_rwkv.py [--config PRESET_OR_YAML] --data FILE... [TrainingArguments flags]"""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import AutoModelForCausalLM
from transformers.hf_argparser import HfArg

from hf_pretrain import CausalLMTrainer, CharTokenizer, Rwkv4Config
from hf_pretrain.data.text import ConsecutiveWindows, LongText, RandomWindows, demo_text, notify_of_overlap
from hf_pretrain.errors import exit_on_input_error, notify_once
from hf_pretrain.runs import RecipeOptions, Run, first_process_first, load_starting_point, parse_arguments

WARMUP_STEPS_WHEN_CONTINUING = 50  # Saved weights come without Adam's moments.


@dataclass
class Options(RecipeOptions):
    """Pretrain RWKV-4 on random windows of one long text."""

    data: list[str] | None = HfArg(default=None, help="Text files, folders or globs, joined in order.")
    eval_data: list[str] | None = HfArg(default=None, help="Text to evaluate on. By default, the last 1%% of --data.")
    encoding: str | None = HfArg(default=None, help="For text that is neither UTF-8 nor UTF-16, such as cp1252.")
    tokenizer_path: str | None = HfArg(default=None, help="A tokenizer's file, folder or Hub name, or else characters.")
    max_length: int = HfArg(default=64, help="Tokens in a window.")
    num_hidden_layers: int = HfArg(default=2, help="Blocks in a new model.")
    hidden_size: int = HfArg(default=128, help="Width of a new model.")
    head_qk_dim: int = HfArg(default=0, help="Width of headQK, or 0 for none.")
    ffn_pre: bool = HfArg(default=False, help="Replace the first time-mix with a channel-mix.")
    l2_wrap: bool = HfArg(default=False, help="Pull the largest logit towards zero.")
    final_learning_rate: float | None = HfArg(default=None, help="Where decay ends: by default, a tenth of the rate.")
    samples_per_epoch: int | None = HfArg(default=None, help="Windows in a mini-epoch. By default, the text's worth.")
    save_every_epochs: int | None = HfArg(default=None, help="Save after every so many mini-epochs.")
    prompt: str = HfArg(default="", help="The start of the sample that is printed at the end.")

    architecture = ("num_hidden_layers", "hidden_size", "head_qk_dim", "ffn_pre", "l2_wrap")
    positive = ("max_length", "num_hidden_layers", "hidden_size", "samples_per_epoch", "save_every_epochs")
    not_negative = ("head_qk_dim",)
    inputs = (*RecipeOptions.inputs, "data", "eval_data", "tokenizer_path")
    incidental = ("encoding", "save_every_epochs", "prompt")


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    options, args = parse_arguments(Options, recipe="pretrain_rwkv", default_config="rwkv-tiny", argv=argv)
    if options.final_learning_rate and "final_learning_rate" not in options.chosen:
        options.final_learning_rate = args.learning_rate / 10
    texts = [LongText(paths, options.encoding) for paths in (options.data or demo_text(), options.eval_data) if paths]
    model, tokenizer = load_starting_point(options, options.tokenizer_path, adjustable=["l2_wrap"])
    with first_process_first():
        if tokenizer is None:
            tokenizer = CharTokenizer.from_text(text.characters() for text in texts)
        tokens = texts[0].tokenize(tokenizer)
        held_out = texts[1].tokenize(tokenizer) if options.eval_data else None

    if options.eval_data:
        notify_of_overlap(texts[0].files, texts[1].files)
    elif args.eval_strategy != "no" or args.eval_on_start:
        tokens, held_out = tokens.hold_out()
    windows_per_step = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    steps_per_epoch = max(1, (options.samples_per_epoch or len(tokens) // options.max_length) // windows_per_step)
    seed = args.seed if args.data_seed is None else args.data_seed
    train_windows = RandomWindows(tokens, options.max_length, steps_per_epoch * windows_per_step, seed)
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
        model = AutoModelForCausalLM.from_config(config)  # Under ZeRO-3, this builds it in shards.
    elif "warmup_steps" not in options.chosen:
        notify_once(f"Continuing from saved weights, with a warm-up of {WARMUP_STEPS_WHEN_CONTINUING} steps.")
        args.warmup_steps = WARMUP_STEPS_WHEN_CONTINUING

    run = Run(args, options, {"data": tokens.digest, "training tokens": len(tokens), "vocabulary": len(tokenizer)})
    if run.finished:
        return
    trainer = CausalLMTrainer(
        model=model,
        args=args,
        train_dataset=train_windows,
        eval_dataset=eval_windows,
        processing_class=tokenizer,
        final_learning_rate=options.final_learning_rate,
    )
    run.train(trainer)
    run.show_sample(model, tokenizer, options.prompt)


if __name__ == "__main__":
    main()
