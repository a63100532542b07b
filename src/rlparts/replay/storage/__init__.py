"""Rows in a ring of arrays. Episodes hook in their streams, flags and frames through `Layout`."""
