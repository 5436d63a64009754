"""The parts that GRPO, PPO and on-policy distillation share."""
