"""`healthctl fleet`: which nodes to ask, asking them, and folding their answers together."""
