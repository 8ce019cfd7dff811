"""The check that a deployed model gives the boxes of what it was made from."""
