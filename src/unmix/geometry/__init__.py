"""Superposition, the recovery of known features, and features that are not lines."""
