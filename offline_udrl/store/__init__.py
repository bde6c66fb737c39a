"""The run store: the only code that knows the paths and the keys of what an output directory holds."""
