"""Tracks from boxes, and counts from tracks: lines and zones."""
