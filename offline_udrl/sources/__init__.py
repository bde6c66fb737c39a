"""From files, names and simulators to a validated dataset."""
