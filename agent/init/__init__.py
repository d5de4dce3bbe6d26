"""`healthctl init`: take stock of the node, draft a config, try it, and fit its timeouts."""
