"""Keeping Amazon ECS from stopping a task while its consumers are working."""

from ._protection import TaskProtection

__all__ = ["TaskProtection"]
