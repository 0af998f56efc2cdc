"""A run folder: what it stores, its checkpoints, and its export."""
