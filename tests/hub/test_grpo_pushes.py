from safetensors.torch import load
from transformers import AutoModelForCausalLM

from hf_pretrain import GRPOConfig, GRPOTrainer
from hf_pretrain.cli import main
from tests.hub.runs import NAME, arguments, assert_same_logits, fetch, follow_the_card, tokenizer
from tests.trainers.decoders import assert_same_weights, decoder


def variety(completions):
    return [float(len(set(text))) for text in completions]


def grpo(folder, **changes):
    return GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained("ada/base"),
        args=arguments(folder, **changes),
        train_dataset=["The 1", "The 2 and", "3 and 3", "4"],
        processing_class=tokenizer(),
        reward_funcs=variety,
        grpo_config=GRPOConfig(method="rloo", max_completion_length=3, num_iterations=2, log_completions=True),
    )


def test_a_policy_is_published_without_its_prompts_and_its_checkpoints_resume(hub, tmp_path, caplog):
    decoder("llama", vocab_size=len(tokenizer())).save_pretrained("base")
    main(["push", "base", "ada/base"])
    trainer = grpo(tmp_path / "run", hub_strategy="all_checkpoints")
    trainer.train()
    trainer.push_to_hub()
    files = hub.files(NAME)
    assert_same_logits(follow_the_card(hub), trainer.model)
    assert "Not pushed" not in caplog.text and "completions.jsonl" not in files
    card = files["README.md"].decode()
    assert "| method | rloo |" in card and "loss_type" not in card

    rollouts = "checkpoint-1/grpo_rollouts_0.safetensors"
    assert load((tmp_path / "run" / rollouts).read_bytes()) and not load(files[rollouts])
    resumed = grpo(tmp_path / "resumed", push_to_hub=False)
    resumed.train(fetch("checkpoint-2"))
    assert_same_weights(resumed.model, trainer.model, atol=0)
