"""Compares what a case expects with what happened, by the rules in the cases' README."""

import random
import re
import string

_PLACEHOLDER = re.compile(r"\$\{(\w+)\}")


class Matcher:
    def __init__(self, variables):
        self.bound = {name: _generate(name, text) for name, text in variables.items()}

    def fill(self, value):
        """Put in the variables that are known."""
        if isinstance(value, dict):
            return {key: self.fill(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.fill(each) for each in value]
        if isinstance(value, str):
            return _PLACEHOLDER.sub(lambda found: str(self.bound.get(found[1], found[0])), value)
        return value

    def check(self, expected, actual, where=""):
        if expected in ("*", {}):
            return
        if isinstance(expected, dict):
            assert isinstance(actual, dict), f"{where}: {actual!r} is not an object"
            for key, each in expected.items():
                assert key in actual, f"{where}: {key} is missing from {actual}"
                self.check(each, actual[key], f"{where}.{key}")
        elif isinstance(expected, str) and (pattern := re.fullmatch(r"\$\{/(.*)/\}", expected)):
            assert re.search(pattern[1], str(actual)), f"{where}: {actual!r} !~ {pattern[1]}"
        elif isinstance(expected, str) and (name := _PLACEHOLDER.fullmatch(expected)):
            bound = self.bound.setdefault(name[1], actual)
            assert actual == bound, f"{where}: {actual!r} != {bound!r}"
        else:
            assert actual == self.fill(expected), f"{where}: {actual!r} != {self.fill(expected)!r}"


def _generate(name, text):
    def letters(found):
        return "".join(random.Random(name).choices(string.ascii_letters, k=int(found[1])))

    return re.sub(r"\$\{GEN_STR:(\d+)\}", letters, text)
