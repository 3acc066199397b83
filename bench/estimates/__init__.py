"""Holds `kiln.estimate` against measured times, on networks that it has never seen."""
