"""`healthctl collective`: collectives across nodes, and the search for the part that breaks them."""
