"""trajkern's detectors in other libraries' interfaces. Each module imports its own library, and nothing else does."""
