"""From the content of a file to a `Dataset`: column roles, padding and episode boundaries."""
