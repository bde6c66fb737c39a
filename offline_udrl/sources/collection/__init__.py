"""Making datasets: scripted controllers, noise, and the Minari writer."""
