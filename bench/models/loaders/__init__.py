"""One loader for each form of model spec. Each returns `ModelComponents`."""
