"""Kvrocks as a source: its checkpoints and write batches, read as edits to a keyspace."""
