"""Compiles a pipeline into a plan, making every check that needs no call."""
