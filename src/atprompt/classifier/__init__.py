"""The Python interface: fit, load, predict and export."""
