"""Waking workers, seeing an attempt to its end, and taking over from a worker that is lost."""
