"""Folded weights, caches, the forward pass, the rollout and the backends."""
