"""Events that a service tells others about, and the subscribers that hear them."""
