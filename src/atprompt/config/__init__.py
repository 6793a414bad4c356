"""The yacs config: its keys, its merge order and its automatic values."""
