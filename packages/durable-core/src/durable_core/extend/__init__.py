"""The two seams on which the other durable packages build. Handlers need neither.

`hosts` is for what runs a handler, and `operations` is for operations of one's own.
The five packages are released together, and these modules may change with them.
"""
