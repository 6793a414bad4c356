"""AAPL's augmentation profiling: how well meta tokens cluster by augmentation."""
