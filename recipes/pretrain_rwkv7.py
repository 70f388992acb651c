"""accelerate launch recipes/pretrain_rwkv7.py [--config PRESET_OR_YAML] --data PATH... [TrainingArguments flags]"""

from collections.abc import Sequence

from hf_pretrain import CausalLMTrainer, Rwkv7ForCausalLM
from hf_pretrain.errors import InputError, exit_on_input_error
from hf_pretrain.formats.rwkv7_states import load_states, tune_states
from hf_pretrain.runs import Run, load_model_and_tokenizer, parse_arguments, with_lora
from hf_pretrain.runs.record import digest_of_weights
from hf_pretrain.runs.rwkv7 import Rwkv7Options, load_rows, new_rwkv7, settle_rates


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    options, args = parse_arguments(Rwkv7Options, recipe="pretrain_rwkv7", default_config="rwkv7-tiny", argv=argv)
    settle_rates(options, args)
    model, tokenizer = load_model_and_tokenizer(options, options.tokenizer_path, adjustable=["l2_wrap"])
    if model is not None and not isinstance(model, Rwkv7ForCausalLM):
        raise InputError(f"{options.model_name_or_path}: is a {model.config.model_type} model. Use pretrain_lm.py.")
    if options.states:
        load_states(model, options.states)
    train, held_out, tokenizer = load_rows(options, args, tokenizer)
    if held_out is None:
        args.eval_strategy, args.eval_on_start = "no", False
    states = options.states and digest_of_weights(options.states)
    run = Run(args, options, {"data": train.digest, "vocabulary": len(tokenizer), "merged states": states})
    if run.finished:
        return

    if model is None:
        model = new_rwkv7(options, tokenizer)
    trainer = CausalLMTrainer(
        model=tune_states(model) if options.tune_states else with_lora(model, options),
        args=args,
        train_dataset=train,
        eval_dataset=held_out,
        processing_class=tokenizer,
        max_length=options.max_length,
        isolate_documents=options.isolate_documents and not options.windows,
        final_learning_rate=options.final_learning_rate,
        decay_type="cosine",
        muon=options.muon,
    )
    run.train(trainer)
    run.show_sample(trainer.model, tokenizer, options.prompt)


if __name__ == "__main__":
    main()
