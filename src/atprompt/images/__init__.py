"""From image files to pixels and stored features."""
