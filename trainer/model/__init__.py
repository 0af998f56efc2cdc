"""A job's model on the ranks: sharded tables and a replicated tower."""
