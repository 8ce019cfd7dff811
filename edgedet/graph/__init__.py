"""All ONNX editing: our own nodes, FP16, and the forms that each runtime needs."""
