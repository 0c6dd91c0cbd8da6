"""Whole jobs on a run folder: one function for each command."""
