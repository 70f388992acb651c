"""What the recipes of PPO and GRPO share: the flags for a policy, prompts and rewards, and the task that these name."""
