"""Prompts as data: layouts, and the soft tokens that fill them."""
