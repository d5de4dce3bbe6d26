"""What the node went through: which findings came and went, under which jobs, and its hardware drains."""
