"""accelerate launch recipes/pretrain_baichuan.py [--config PRESET_OR_YAML] --data PATH... --tokenizer_path FILE"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from transformers.hf_argparser import HfArg

from hf_pretrain import BaichuanConfig, CausalLMTrainer
from hf_pretrain.errors import exit_on_input_error
from hf_pretrain.runs import (
    LoraOptions,
    Run,
    fit_max_length,
    load_model_and_tokenizer,
    new_model,
    parse_arguments,
    with_lora,
)
from hf_pretrain.runs.legacy.baichuan import deepspeed_settings, rename_flags
from hf_pretrain.runs.text import DecoderOptions, load_documents, new_config


@dataclass
class Options(LoraOptions, DecoderOptions):
    """Pretrain Baichuan or Baichuan2 on packed documents. The original script's flags work too: --data_dir,
    --steps_per_epoch, --checkpoint_saving_path and a bare --deepspeed."""

    position_embedding: Literal["rope", "alibi"] = HfArg(
        default="rope", help="Position encoding: rope as in the 7B models, or alibi as in the 13B ones."
    )
    norm_head: bool = HfArg(default=False, help="Normalize the rows of the output layer, as Baichuan2 does.")
    z_loss_weight: float = HfArg(default=0.0, help="Weight of the z-loss, which is the squared largest logit.")
    deepspeed_config: str | None = HfArg(default=None, help="DeepSpeed file whose values set the training arguments.")

    architecture = (*DecoderOptions.architecture, "position_embedding", "norm_head", "z_loss_weight")
    not_negative = (*DecoderOptions.not_negative, "z_loss_weight")
    inputs = (*DecoderOptions.inputs, "deepspeed_config")


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    options, args = parse_arguments(
        Options,
        recipe="pretrain_baichuan",
        default_config="baichuan-tiny",
        argv=rename_flags(sys.argv[1:] if argv is None else argv),
        translate=deepspeed_settings,
    )
    model, tokenizer = load_model_and_tokenizer(options, options.tokenizer_path, adjustable=["z_loss_weight"])
    options.max_length = fit_max_length(options, model)
    train, held_out, tokenizer = load_documents(options, args, tokenizer)
    if held_out is None:
        args.eval_strategy, args.eval_on_start = "no", False
    run = Run(args, options, {"data": train.digest, "vocabulary": len(tokenizer)})
    if run.finished:
        return

    if model is None:
        model = new_model(new_config(BaichuanConfig, options, tokenizer))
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
