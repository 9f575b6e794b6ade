"""Fills the files that a writer laid out, in fixed memory."""
