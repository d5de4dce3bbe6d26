"""A node's evidence in one file: taking it, removing its secrets, and judging it again."""
