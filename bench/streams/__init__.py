"""Sample order and batching. This package depends on no specific method or dataset."""
