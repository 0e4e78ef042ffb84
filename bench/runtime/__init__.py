"""Devices, threads, global torch state and CUDA graphs."""
