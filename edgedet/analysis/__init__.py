"""Evaluation, profiling and training logs.

The modules here are those that the docs name, and `figures`, the plotting that two of the tools
share. Each tool's other parts are in its folder: `scoring`, `profiling` and `logs`.
"""
