"""Runs a model over the held-out windows, and aggregates per-token nats into a `Result`."""
