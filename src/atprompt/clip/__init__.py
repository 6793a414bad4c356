"""Frozen CLIP: its weights, its two towers, and the kernels that speed them up."""
