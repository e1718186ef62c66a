"""Durable multi-agent workflows."""
