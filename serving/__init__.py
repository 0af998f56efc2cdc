"""Scoring an exported model, in process or over HTTP, with no torch installed."""

from dinrec.serving.scorer import Scorer

__all__ = ["Scorer"]
