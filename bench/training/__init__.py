"""Train source models from an architecture, a recipe and a dataset."""
