"""Finding attributes: asking a language model for bases, and ranking their combinations."""
