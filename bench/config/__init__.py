"""Validate flags, presets and keyword arguments. This package must not import torch."""
