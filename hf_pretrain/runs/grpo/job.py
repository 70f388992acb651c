"""What `hf-pretrain plan` counts for GRPO and RLOO."""

from hf_pretrain.runs.rl.job import RLJob
from hf_pretrain.trainers.rl.grpo.config import GRPOConfig


class GRPOJob(RLJob):
    """GRPO or RLOO, which sample a whole round at once."""

    config_class = GRPOConfig
    config_fields = ("method", "beta", "num_generations", "steps_per_generation", "generation_batch_size")

    def cached_rows(self) -> int:
        return self.config.round_size(self.batch_size, self.accumulation, self.replicas)
