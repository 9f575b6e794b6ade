"""Learned position tables, and every side file that describes them."""
