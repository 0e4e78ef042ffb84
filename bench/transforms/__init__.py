"""Batched image transforms on tensors, with separate parameters for each image."""
