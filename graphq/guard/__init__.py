"""The range guard: an example far outside the calibrated ranges takes a path that needs none."""
