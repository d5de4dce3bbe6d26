"""The parts of the plugin contract. Import them from `checks`."""
