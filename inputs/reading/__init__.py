"""Parquet, CSV and JSON Lines as checked Arrow columns."""
