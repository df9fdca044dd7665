"""Runs command handlers and subscribers by their rules. docs/commands.md gives the guarantees."""
