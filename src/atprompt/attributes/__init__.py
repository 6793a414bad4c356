"""Attributes: asking a language model for bases, combining searches, and AAPL's profiles of finished runs."""
