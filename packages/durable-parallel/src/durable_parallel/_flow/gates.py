"""Evaluates a node's condition as its dependencies settle, at a constant cost for each."""

from durable_parallel._flow.handles import Edge, Group, walk
from durable_parallel._flow.results import NodeStatus


class Gate:
    """Tracks whether one node's condition holds, as the nodes that it names end.

    Each end decides one edge, and then as many of the groups around it as it can. For
    `(a | b) & c`:

        a fails       The edge `a` is false. The `|` still has one undecided part.
        b succeeds    The edge `b` is true, and so is the `|`. The `&` still waits for `c`.
        c succeeds    The edge `c` is true. It was the last part of the `&`, so the verdict is true.
    """

    def __init__(self, condition: Group) -> None:
        self._condition = condition
        self._parent: dict[Edge | Group, Group | None] = dict(walk(condition))
        self._undecided: dict[Group, int] = {}
        """For each group, how many of its parts are not decided yet."""
        for part in self._parent:
            if isinstance(part, Group):
                self._undecided[part] = len(part.parts)
        self._decided: dict[Edge | Group, bool] = {}
        if not condition.parts:
            self._decided[condition] = True

    @property
    def verdict(self) -> bool | None:
        """True once the condition holds, False once it never can, and None until then."""
        return self._decided.get(self._condition)

    def settle(self, edge: Edge, status: NodeStatus) -> None:
        """Note that the node which `edge` names has ended with `status`."""
        holds = edge.wanted in ("completed", status.lower())
        part: Edge | Group = edge
        while True:
            self._decided[part] = holds
            group = self._parent[part]
            if group is None or group in self._decided:
                return
            self._undecided[group] -= 1
            # One true part decides a `|`, one false part an `&`, and the last part either.
            if holds != group.is_any and self._undecided[group]:
                return
            part = group

    def matched(self) -> list[str]:
        """Return the names of the nodes that made the condition hold.

        Of a `|`, only the first side that holds is counted.
        """
        names = []
        stack: list[Edge | Group] = [self._condition]
        while stack:
            part = stack.pop()
            if isinstance(part, Edge):
                names.append(part.node.name)
            elif part.is_any:
                stack.append(next(side for side in part.parts if self._decided.get(side)))
            else:
                stack += reversed(part.parts)
        return names
