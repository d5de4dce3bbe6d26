"""The healthctl daemon and command."""

__version__ = "0.1.0"
