"""`healthctl init`: list the node's parts, draft a config, try it, and fit its timeouts."""
