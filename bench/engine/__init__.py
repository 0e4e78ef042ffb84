"""Compute cells: drive each method through its stream and score its predictions."""
