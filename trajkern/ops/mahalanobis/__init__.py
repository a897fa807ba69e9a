"""The nearest class mean under one shared covariance."""
