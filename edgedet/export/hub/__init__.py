"""Exports the detectors of Hugging Face's transformers, from the hub or from a folder."""
