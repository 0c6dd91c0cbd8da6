"""Directions that steer, what they achieve, and what they cost."""
