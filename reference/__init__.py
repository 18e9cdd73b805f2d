"""The executable specification: a device model, and a runtime core on top of it."""
