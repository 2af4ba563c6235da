"""Readers, stored datasets and traces."""
