"""Everything about other people's code: their trainer names, keys, defaults and checkpoints."""
