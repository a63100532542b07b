"""Checkpoints and pickles. They hold a state: plain data, with `Rows` for its large arrays."""
