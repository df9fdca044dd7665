"""Publishing changes and commands, from services and from files."""
