"""What every other package uses: errors, settings, atomic files and hashes of code."""
