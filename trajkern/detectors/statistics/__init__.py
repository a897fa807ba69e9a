"""The statistics of ID data that several detectors share."""
