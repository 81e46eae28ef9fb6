"""What a model reads and what it labels, as data."""

from fedpipeline.tasks.builtin import CUSTOM, DEFAULT_TASK, SHIPPED_TASK, STROKE, TASKS, TISSUE, task_named, task_names
from fedpipeline.tasks.task import Task

__all__ = ["CUSTOM", "DEFAULT_TASK", "SHIPPED_TASK", "STROKE", "TASKS", "TISSUE", "Task", "task_named", "task_names"]
