"""Reinforcement learning: prompts, rewards, rollouts and the reference model."""
