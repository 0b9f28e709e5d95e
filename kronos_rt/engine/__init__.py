"""The forward pass, sessions and their pools, the rollout and the prefix cache."""
