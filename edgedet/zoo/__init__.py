"""Pretrained models by name: their list, their download, and the files that are kept of them."""
