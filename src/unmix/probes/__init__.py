"""Probes with their controls, and monitors."""
