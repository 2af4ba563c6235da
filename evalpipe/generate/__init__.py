"""Test sets from documents."""
