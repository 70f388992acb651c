"""accelerate launch recipes/train_grpo.py --model_name_or_path NAME --prompts FILE [--reward_funcs FILE:NAME ...]"""

from collections.abc import Sequence

from hf_pretrain import GRPOTrainer
from hf_pretrain.errors import exit_on_input_error
from hf_pretrain.runs import Run
from hf_pretrain.runs.grpo import DigitsTask, GRPOOptions, Summary, Task, parse_grpo_arguments


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    options, args = parse_grpo_arguments(GRPOOptions, recipe="train_grpo", argv=argv)
    task = Task(options, args) if options.model_name_or_path else DigitsTask(options, args)
    run = Run(args, options, task.fingerprints, adjustable=options.adjustable)
    if run.finished:
        return

    reward_funcs, metric_fn = task.reward_fn(), task.metric_fn()  # Load these first, so that a mistake shows early.
    policy = task.policy()
    trainer = GRPOTrainer(
        model=policy,
        args=args,
        train_dataset=task.prompts,
        eval_dataset=task.eval_prompts,
        processing_class=task.tokenizer,
        reward_funcs=reward_funcs,
        metric_fn=metric_fn,
        grpo_config=options.grpo_config(),
        peft_config=options.peft_config(policy),
        callbacks=[Summary()],
        muon=options.muon,
    )
    run.train(trainer)


if __name__ == "__main__":
    main()
