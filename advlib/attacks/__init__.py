"""White-box attacks: plain functions of a model and images that all return an `AttackResult`."""
