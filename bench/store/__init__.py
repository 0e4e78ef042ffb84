"""Read and write results: one Parquet file per cell, and one record per run. No module here imports torch."""
