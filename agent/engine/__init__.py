"""Runs checks and holds their latest results."""
