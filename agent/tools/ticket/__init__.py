"""`healthctl snapshot --ticket`: one page about a node's faulty parts, for their vendor."""
