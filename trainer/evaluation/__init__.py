"""Scoring with a trained model: metrics, predictions and explanations."""
