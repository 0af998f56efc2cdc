"""Checks of the prepared result, which refuse data that can't be right however its job was written."""
