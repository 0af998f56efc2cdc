"""Impression rows: each has a candidate, its label, and its histories as lists."""
