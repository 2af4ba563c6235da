"""The types that every other layer stands on."""
