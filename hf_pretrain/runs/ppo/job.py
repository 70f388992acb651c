"""What `hf-pretrain plan` counts for PPO."""

from transformers import PreTrainedConfig

from hf_pretrain.runs.planning.job import Settings, sized_config
from hf_pretrain.runs.ppo.options import PPOOptions
from hf_pretrain.runs.rl.job import RLJob
from hf_pretrain.trainers.rl.ppo.config import PPOConfig


class PPOJob(RLJob):
    """PPO. A new model is sized as `ThroughputTask`'s random policy is."""

    config_class = PPOConfig
    config_fields = ("init_kl_coef", "num_rollouts", "ppo_epochs")

    @classmethod
    def new_config(cls, recipe: str, settings: Settings) -> PreTrainedConfig:
        width, heads = settings["hidden_size"], settings["num_attention_heads"]
        return sized_config("starcoder2", settings, None, intermediate_size=4 * width, num_key_value_heads=heads)

    def steps_in_run(self) -> int:
        settings = self.settings
        if settings.get("throughput"):
            return max(1, settings.get("num_prompts", PPOOptions.num_prompts) // self.rows_per_step)
        return settings.get("num_rounds", 0) * self.config.steps_per_round(self.batch_size * self.accumulation)

    def cached_rows(self) -> int:
        return self.settings.get("chunk_size", 0)
