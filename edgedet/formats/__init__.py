"""Recognising model files and reading their specs, quickly and with no heavy imports."""
