"""accelerate launch recipes/pretrain_lm.py [--config PRESET] [--model_config JSON_FOLDER_OR_HUB_NAME] --data PATH..."""

from collections.abc import Sequence
from dataclasses import dataclass

from hf_pretrain import CausalLMTrainer
from hf_pretrain.errors import exit_on_input_error, notify_once
from hf_pretrain.formats.byte_bpe import train_byte_bpe
from hf_pretrain.optim import zero_output_projections
from hf_pretrain.runs import LoraOptions, Run, fit_max_length, load_model_and_tokenizer, parse_arguments, with_lora
from hf_pretrain.runs.lm import LMOptions, new_decoder
from hf_pretrain.runs.text import load_documents


@dataclass
class Options(LoraOptions, LMOptions):
    """Pretrain any decoder of transformers from its config, or continue a saved one, on packed documents."""


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    options, args = parse_arguments(Options, recipe="pretrain_lm", default_config="lm-tiny", argv=argv)
    model, tokenizer = load_model_and_tokenizer(options, options.tokenizer_path)
    if new := new_decoder(options):
        model = new.outline  # It has shapes and no weights, which wait until the tokenizer is known.
        tokenizer = tokenizer or new.own_tokenizer()
        options.vocab_size = new.vocab_size
    options.max_length = fit_max_length(options, model)
    train, held_out, tokenizer = load_documents(options, args, tokenizer, train_tokenizer=train_byte_bpe)
    if held_out is None:
        args.eval_strategy, args.eval_on_start = "no", False
    run = Run(args, options, {"data": train.digest, "vocabulary": len(tokenizer), "model_config": new and new.identity})
    if run.finished:
        return

    if new:
        model = new.build(tokenizer, options.max_length)
        if options.zero_output_projections and not zero_output_projections(model):
            notify_once("Zeroed output projections do not suit this model, so it keeps its own initial weights.")
    trainer = CausalLMTrainer(
        model=with_lora(model, options),
        args=args,
        train_dataset=train,
        eval_dataset=held_out,
        processing_class=tokenizer,
        max_length=options.max_length,
        isolate_documents=options.isolate_documents,
        muon=options.muon,
    )
    run.train(trainer)
    run.show_sample(trainer.model, tokenizer, options.prompt)


if __name__ == "__main__":
    main()
