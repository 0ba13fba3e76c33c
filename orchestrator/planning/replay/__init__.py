"""Runs the placement policy on recorded spot availability."""
