"""`edgedet eval --report`: where the model, or the labels, are wrong."""
