"""Declared options, the merge order and recipes. It is handed a method's options, and imports no method."""
