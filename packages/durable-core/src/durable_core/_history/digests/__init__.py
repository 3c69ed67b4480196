"""Digests of a map's items, by which a stored result stays with the item that it came from.

Each item is described as a text, and the text is hashed. For example, `(1.0, {"b": 2, "a": 1})` is
described as `(0x1,dict((1'a,0x1),(1'b,0x2)))`. A whole number is in hex, and a string comes
after its length. These rules hold:

- A digest follows value, and never identity, hash seeds or the order of a set or a dictionary.
- Items that differ get different digests. An item that cannot be read is refused.
- Whatever several items share is read once.

Digests are a stored format, which test vectors pin: a running execution fails if one changes.

    digester.py   the digests of a map's items
    reader.py     describes each item, and refuses those that cannot be told apart
    recent.py     remembers the descriptions of plain items for later invocations
    walk.py       describes built-in values and containers, and remembers what is shared
    objects.py    describes every other object
    libraries.py  what stands for an array, a table, a database row or a client
    format2.py    describes objects as histories of format 2 did
"""
