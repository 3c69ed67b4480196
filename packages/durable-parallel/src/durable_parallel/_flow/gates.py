"""Evaluates a node's condition as its dependencies settle, at a constant cost for each."""

from durable_parallel._flow.handles import Edge, Group, walk
from durable_parallel._flow.results import NodeStatus


class Gate:
    def __init__(self, condition: Group) -> None:
        self._condition = condition
        self._holder: dict[Edge | Group, Group | None] = dict(walk(condition))
        self._undecided = {
            each: len(each.parts) for each in self._holder if isinstance(each, Group)
        }
        self._decided: dict[Edge | Group, bool] = {} if condition.parts else {condition: True}

    @property
    def verdict(self) -> bool | None:
        """True once the condition holds, and False once it never can."""
        return self._decided.get(self._condition)

    def settle(self, edge: Edge, status: NodeStatus) -> None:
        holds = edge.wanted in ("completed", status.lower())
        part: Edge | Group = edge
        while True:
            self._decided[part] = holds
            group = self._holder[part]
            if group is None or group in self._decided:
                return
            self._undecided[group] -= 1
            # One true part decides a `|`, one false part an `&`, and the last part either.
            if holds != group.is_any and self._undecided[group]:
                return
            part = group

    def matched(self) -> list[str]:
        """The dependencies that made it hold: for a `|`, the first side that does."""
        names = []
        stack: list[Edge | Group] = [self._condition]
        while stack:
            part = stack.pop()
            if isinstance(part, Edge):
                names.append(part.node.name)
            elif part.is_any:
                stack.append(next(each for each in part.parts if self._decided.get(each)))
            else:
                stack += reversed(part.parts)
        return names
