"""Flows: graphs of nodes that start when their conditions hold."""
