"""Agents and tools, built from the same nodes, steps and questions that users get."""
