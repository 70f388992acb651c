"""accelerate launch recipes/pretrain_open_llama.py [--config PRESET_OR_YAML] --data PATH... --tokenizer_path FILE"""

from collections.abc import Sequence
from dataclasses import dataclass

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.hf_argparser import HfArg

from hf_pretrain import CausalLMTrainer, OpenLlamaConfig
from hf_pretrain.errors import exit_on_input_error
from hf_pretrain.runs import Run, load_starting_point, parse_arguments
from hf_pretrain.runs.legacy.open_llama import MODEL_OPTIONS, load_weights, original_settings, read_model_config
from hf_pretrain.runs.text import DecoderOptions, load_text, new_config
from hf_pretrain.trainers.callbacks import SampleGeneration

PROMPTS = [
    "The oldest way to cross a river is",
    "def count_words(text):",
    "从前有一座山",
    "user:What is a comet?\nsystem:",
]


@dataclass
class Options(DecoderOptions):
    """Pretrain Open-Llama on packed documents, or tune it on instructions."""

    train_config: str | None = HfArg(default=None, help="A training YAML in the original's format.")
    model_config: str | None = HfArg(default=None, help="A model JSON in the original's format.")
    ckpt: str | None = HfArg(default=None, help="Start from a bare file of weights, of the size that is configured.")
    initializer_range: float = HfArg(default=0.02, help="Standard deviation of the initial weights.")
    rms_norm_eps: float = HfArg(default=1e-5, help="Epsilon of the norms.")
    hidden_dropout_prob: float = HfArg(default=0.0, help="Dropout after each MLP.")
    attention_dropout_prob: float = HfArg(default=0.0, help="Dropout on the attention weights.")
    use_stable_embedding: bool = HfArg(default=False, help="Follow the embedding with a LayerNorm.")
    shared_input_output_embedding: bool = HfArg(default=False, help="Use the embedding as the output layer.")
    use_lora: bool = HfArg(default=False, help="Train only adapters of rank 1 on the queries and values.")
    generate_samples: bool = HfArg(default=False, help="Continue some prompts at the start and every --eval_steps.")
    sample_prompts: list[str] | None = HfArg(default=None, help="Those prompts.")

    architecture = MODEL_OPTIONS
    incidental = (*DecoderOptions.incidental, "generate_samples", "sample_prompts")
    inputs = (*DecoderOptions.inputs, "train_config", "model_config")
    weights = (*DecoderOptions.weights, "ckpt")


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    options, args = parse_arguments(
        Options, recipe="pretrain_open_llama", default_config="open-llama-tiny", argv=argv, translate=original_settings
    )
    model, tokenizer = load_starting_point(options, options.tokenizer_path)
    train, held_out, tokenizer = load_text(options, args, tokenizer)
    model_keys = read_model_config(options.model_config)
    run = Run(args, options, {"data": train.digest, "vocabulary": len(tokenizer), "model_config": model_keys})
    if run.finished:
        return

    if model is None:
        config = new_config(OpenLlamaConfig, options, tokenizer, **model_keys)
        model = load_weights(options.ckpt, config) if options.ckpt else AutoModelForCausalLM.from_config(config)
    if options.use_lora:
        lora = LoraConfig(
            task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], r=1, lora_alpha=32, lora_dropout=0.1
        )
        model = get_peft_model(model, lora)
    trainer = CausalLMTrainer(
        model=model,
        args=args,
        train_dataset=train,
        eval_dataset=held_out,
        processing_class=tokenizer,
        max_length=options.max_length,
        isolate_documents=options.isolate_documents,
    )
    if options.generate_samples:
        prompts = options.sample_prompts or PROMPTS
        trainer.add_callback(SampleGeneration(prompts, max_new_tokens=256, repetition_penalty=2.0))
    run.train(trainer)
    run.show_sample(trainer.model, tokenizer, options.prompt)


if __name__ == "__main__":
    main()
