"""Padding, collation and adapter set-up."""
