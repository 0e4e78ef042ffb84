"""Distribute jobs to worker processes on this machine, on a Dask cluster or on SLURM."""
