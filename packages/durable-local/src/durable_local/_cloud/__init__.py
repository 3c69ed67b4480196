"""Runs on AWS, read through the same `Execution` and the same views as local ones."""
