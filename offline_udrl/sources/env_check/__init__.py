"""Checks that an environment produced a dataset."""
