"""Frames from sources, through stages, to sinks."""
