"""Datasets: locate, download and decode their files, and cache generated corruptions."""
