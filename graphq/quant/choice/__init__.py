"""Scales from what calibration saw."""
