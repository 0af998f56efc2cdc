"""Timings of dinrec beside its peers. docs/performance.md has the figures and the method."""
