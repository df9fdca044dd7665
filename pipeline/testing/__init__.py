"""Run a topology in process, with no broker."""

from pipeline.testing.driver import Driver

__all__ = ["Driver"]
