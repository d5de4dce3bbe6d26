"""The config: finding its files, checking them, and the typed result."""
