"""Run folders, aggregation, comparison, gates and calibration."""
