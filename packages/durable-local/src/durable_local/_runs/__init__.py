"""A `Run`, over any source of events: the local service, a saved file, or AWS."""
