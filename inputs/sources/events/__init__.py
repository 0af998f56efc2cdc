"""Event logs: who did what and when, turned into samples that point into the log."""
