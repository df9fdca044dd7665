"""Replays the op log into Redis, Valkey or Kvrocks."""
