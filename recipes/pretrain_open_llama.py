"""accelerate launch recipes/pretrain_open_llama.py [--config PRESET_OR_YAML] --data PATH... --tokenizer_path FILE"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from peft import LoraConfig, get_peft_model
from transformers.hf_argparser import HfArg

from hf_pretrain import CausalLMTrainer, OpenLlamaConfig
from hf_pretrain.errors import InputError, exit_on_input_error
from hf_pretrain.runs import (
    LoraOptions,
    Run,
    fit_max_length,
    load_model_and_tokenizer,
    new_model,
    parse_arguments,
    with_lora,
)
from hf_pretrain.runs.legacy.open_llama import MODEL_OPTIONS, load_weights, original_settings, read_model_config
from hf_pretrain.runs.text import DecoderOptions, load_documents, new_config
from hf_pretrain.trainers.callbacks import SampleGeneration

PROMPTS = [
    "The oldest way to cross a river is",
    "def count_words(text):",
    "从前有一座山",
    "user:What is a comet?\nsystem:",
]


@dataclass
class Options(LoraOptions, DecoderOptions):
    """Pretrain Open-Llama on packed documents, or tune it on instructions."""

    train_config: str | None = HfArg(default=None, help="Training YAML in the original Open-Llama's format.")
    model_config: str | None = HfArg(default=None, help="Model JSON in the original Open-Llama's format.")
    ckpt: str | None = HfArg(default=None, help="Start from this state dict file. It must match the model sizes.")
    initializer_range: float = HfArg(default=0.02, help="Standard deviation of the initial weights.")
    rms_norm_eps: float = HfArg(default=1e-5, help="Epsilon of the RMSNorm layers.")
    hidden_dropout_prob: float = HfArg(default=0.0, help="Dropout after each MLP.")
    attention_dropout_prob: float = HfArg(default=0.0, help="Dropout on the attention weights.")
    use_stable_embedding: bool = HfArg(default=False, help="Follow the embedding with a LayerNorm.")
    shared_input_output_embedding: bool = HfArg(default=False, help="Tie the output layer to the embedding.")
    use_lora: bool = HfArg(default=False, help="Train only rank-1 LoRA adapters on the queries and values.")
    generate_samples: bool = HfArg(default=False, help="Generate sample text at the start and every --eval_steps.")
    sample_prompts: list[str] | None = HfArg(default=None, help="Prompts for --generate_samples.")

    architecture = MODEL_OPTIONS
    incidental = (*DecoderOptions.incidental, "generate_samples", "sample_prompts")
    inputs = (*DecoderOptions.inputs, "train_config", "model_config")
    weights = (*DecoderOptions.weights, "ckpt")
    mutually_exclusive = (("use_lora", "lora_rank"),)
    needs: ClassVar = {"generate_samples": ("sample_prompts",)}
    help_groups: ClassVar = {
        "Model": ("model_config", "ckpt", "use_lora"),
        "Run": ("train_config", "generate_samples"),
    }


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    options, args = parse_arguments(
        Options, recipe="pretrain_open_llama", default_config="open-llama-tiny", argv=argv, translate=original_settings
    )
    if options.use_lora and options.lora_rank:
        raise InputError("--use_lora and --lora_rank both add adapters. Give one of them.")
    model, tokenizer = load_model_and_tokenizer(options, options.tokenizer_path)
    options.max_length = fit_max_length(options, model)
    train, held_out, tokenizer = load_documents(options, args, tokenizer)
    if held_out is None:
        args.eval_strategy, args.eval_on_start = "no", False
    model_keys = read_model_config(options.model_config)
    run = Run(args, options, {"data": train.digest, "vocabulary": len(tokenizer), "model_config": model_keys})
    if run.finished:
        return

    if model is None:
        config = new_config(OpenLlamaConfig, options, tokenizer, **model_keys)
        model = load_weights(options.ckpt, config) if options.ckpt else new_model(config)
    if options.use_lora:
        lora = LoraConfig(
            task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], r=1, lora_alpha=32, lora_dropout=0.1
        )
        model = get_peft_model(model, lora)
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
    if options.generate_samples:
        answerer = "system" if options.dialogue_format == "paired" else "assistant"
        prompts = options.sample_prompts or [prompt.replace("system:", f"{answerer}:") for prompt in PROMPTS]
        trainer.add_callback(SampleGeneration(prompts, max_new_tokens=256, repetition_penalty=2.0))
    run.train(trainer)
    run.show_sample(trainer.model, tokenizer, options.prompt)


if __name__ == "__main__":
    main()
