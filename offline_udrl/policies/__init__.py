"""What a policy is made of, how it acts, and how it is exported."""
