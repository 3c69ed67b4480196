"""Handlers for AWS's conformance cases, and the code that checks a run against a case."""
