"""Datasets: reading, sampling, checking and downloading them."""
