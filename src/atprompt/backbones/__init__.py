"""Frozen towers behind one interface. Nothing outside this package reads a weight."""
