"""Scoring a model on text or on answers, and showing the scores as tables and as a report."""
