"""Reads users' rows, chooses among them, and stores datasets."""
