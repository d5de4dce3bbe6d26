"""`healthctl report`: the results of burn-ins and of tests across nodes, merged into one table."""
