"""Making a range guard: its bounds, and the repairs that its slow path needs."""
