"""Mixtures of experts: grouped matmuls, the load-balancing loss, and routing replay."""
