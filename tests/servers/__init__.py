"""Real servers for the tests, each on loopback and in a folder of its own."""
