"""Encoded samples on disk, and the cache that holds them."""
