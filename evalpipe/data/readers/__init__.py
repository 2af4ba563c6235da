"""Reads rows from files, DataFrames and Python objects. `sources` chooses the reader."""
