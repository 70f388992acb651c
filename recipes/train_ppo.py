"""accelerate launch recipes/train_ppo.py [TRLX_JSON] --model_name_or_path NAME --prompts FILE --reward_fn FILE:NAME"""

from collections.abc import Sequence

from hf_pretrain import PPOTrainer
from hf_pretrain.errors import exit_on_input_error
from hf_pretrain.runs import Run
from hf_pretrain.runs.ppo import PPOOptions, RandomWalksTask, Summary, Task, ThroughputTask, parse_ppo_arguments


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    options, args = parse_ppo_arguments(PPOOptions, recipe="train_ppo", argv=argv)
    task: Task
    if options.throughput:
        task = ThroughputTask(options, args)
    elif options.model_name_or_path:
        task = Task(options, args)
    else:
        task = RandomWalksTask(options, args)
    args.max_steps = task.max_steps
    run = Run(args, options, task.fingerprints, adjustable=options.adjustable)
    if run.finished:
        return

    reward_fn, metric_fn = task.reward_fn(), task.metric_fn()  # Load these first, so that a mistake shows early.
    policy = task.policy()
    trainer = PPOTrainer(
        model=policy,
        args=args,
        train_dataset=task.prompts,
        eval_dataset=task.eval_prompts,
        processing_class=task.tokenizer,
        reward_fn=reward_fn,
        metric_fn=metric_fn,
        ppo_config=options.ppo_config(),
        peft_config=options.peft_config(policy),
        callbacks=[Summary()],
        muon=options.muon,
    )
    run.train(trainer)


if __name__ == "__main__":
    main()
