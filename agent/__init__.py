"""The healthctl daemon and command."""

__version__ = "0.2.0"
