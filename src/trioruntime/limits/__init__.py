"""Limits on a consumer's handlers: for each key, and across replicas."""

from ._limits import Concurrency, Rate

__all__ = ["Concurrency", "Rate"]
