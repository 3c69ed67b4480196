"""The interfaces on which the other durable packages build. Handlers need none of them.

`hosts` is for what runs a handler, `operations` is for operations of one's own, and `inspection`
is for looking into Python objects. The five packages are released together, and these modules may
change with them.
"""
