"""TensorRT: loading it, the plugins, the builder with its check, and the back end for plans."""
