"""Checks and visualizations that store no results."""
