"""The parts of `edgedet eval`: the best threshold, and the plot of precision and recall."""
