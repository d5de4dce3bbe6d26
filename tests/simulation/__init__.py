"""A fleet on a virtual clock. docs/simulation.md describes it."""
