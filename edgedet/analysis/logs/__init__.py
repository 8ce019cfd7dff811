"""The parts of the training log tool."""
