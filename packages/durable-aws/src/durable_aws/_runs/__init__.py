"""Starts, finds and answers runs on AWS, for `Client` and for durable_local's commands.

A run is one execution, or the chain of executions that `continue_as_new` makes.

function.py      starts, finds and lists the runs of a function
starting.py      starts the runs that a handler asks for
listing.py       lists a function's executions, and finds one by its name
run.py           follows a run from each of its executions to the next
chains.py        finds the later executions of a run
execution.py     reads one execution's status and state
stopping.py      stops it and its parts
cancelling.py    asks it and its parts to wind up
callbacks.py     finds its open callbacks, and answers them
sending.py       delivers a message to an inbox exactly once
history.py       reads a whole history
tail.py          reads a history backwards, only as far as is needed
lambda_api.py    makes the calls, and explains their failures
"""
