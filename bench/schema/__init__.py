"""Constants and parsers that several layers share. This package must not import torch."""
