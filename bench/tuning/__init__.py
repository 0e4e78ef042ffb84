"""Search hyperparameters on held-out data, with the same trial budget for every method."""
