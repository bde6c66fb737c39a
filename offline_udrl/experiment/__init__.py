"""From what was asked for to the work that is still to do, and the workers that do it."""
