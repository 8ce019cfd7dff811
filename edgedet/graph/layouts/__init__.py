"""Other tools' ONNX detectors: fixing their shapes, finding their heads, and ending them ours."""
