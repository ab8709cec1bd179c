"""Whole models: `deferred`, `plan` and `materialize`."""
