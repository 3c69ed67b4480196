"""Shows runs to people, as trees, timelines and progress bars.

Whatever text comes from a user is escaped, so that it cannot steer a terminal or a browser.

operations.py    turns an execution's records into `Operation` objects, and finds one by its path
values.py        decodes their stored results
undos.py         finds the undo steps that have failed, or can never finish
messages.py      tells which messages were received, and which still wait
deadlines.py     tells when a wait ends, or a callback times out
outline.py       arranges the operations as a hierarchy, and counts the items of batches
tree.py          draws that hierarchy for a terminal
timeline.py      draws it as a web page
progress.py      shows a run while it runs
text.py          escapes text, and formats durations and sizes
"""
