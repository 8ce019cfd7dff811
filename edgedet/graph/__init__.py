"""All ONNX editing: our own nodes, FP16, and the forms that each runtime needs.

Every rewrite is built on one toolkit. `writer.GraphWriter` makes nodes, `edit.GraphEditor` is a
writer that rebuilds an existing graph, and `edit.GraphIndex` answers questions about one.
"""
