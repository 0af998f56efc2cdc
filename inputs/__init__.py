"""From files to batches of encoded ids, with NumPy and Arrow alone."""
