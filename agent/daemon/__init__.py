"""Puts the parts together, and serves them: HTTP, metrics and systemd."""
