"""A small project whose function reaches one number by every kind of route."""

import os

from support.processes import write

KNOBS = """helper method attribute default decorator constant array frame file lazy closure enum
    field alias table named listed loader prop variable model""".split()  # noqa: SIM905

HELPERS = """
    {padding}
    import dataclasses, enum, functools, logging, threading
    import pydantic

    log, lock = logging.getLogger("helpers"), threading.Lock()

    def unrelated():
        return {unrelated}

    def helper():
        '''Documented {unrelated} times.'''
        with lock:  # a comment, {unrelated}
            log.debug("helping")
            return {helper}

    def decorated(fn):
        @functools.wraps(fn)
        def wrapper(*given):
            return [*fn(*given), {decorator}]
        return wrapper

    class Base:
        attribute = {attribute}

        def method(self):
            return {method}

    class Model(Base):
        @property
        def prop(self):
            return {prop}

    class Level(enum.Enum):
        HIGH = {enum}

    @dataclasses.dataclass
    class Options:
        values: list = dataclasses.field(default_factory=lambda: [{field}])

    class Settings(pydantic.BaseModel):
        size: int = {model}

    @functools.cache
    def load():
        with open("data" + "/loader.txt") as file:
            return file.read()
"""
CONFIG = "VALUE = {alias}\n"
LAZY = "def value():\n    return {lazy}\n"
MAIN = """
    {padding}
    import glob, os, pathlib, subprocess
    import numpy, pandas
    import edited_config, edited_helpers
    from edited_helpers import Level, Model, Options, Settings, decorated, load

    CONSTANT, TABLE = {constant}, {{"rate": [{table}]}}
    ARRAY = numpy.full(200_000, {array})
    FRAME = pandas.DataFrame({{"a": [{frame}] * 70, "b": "text"}})
    NAMED = pathlib.Path("named.txt")

    def make(number):
        return lambda: number

    closed = make({closure})

    def through(module):
        return module.VALUE

    @decorated
    def score(n, default={default}):
        from edited_lazy import value

        with open("calls.log", "a") as log:
            log.write("ran\\n")
        model = Model()
        return [
            n, default, CONSTANT, TABLE["rate"], int(ARRAY[-1]), int(FRAME["a"].sum()), value(),
            edited_helpers.helper(), model.method(), model.attribute, model.prop, closed(),
            Level.HIGH.value, Options().values, through(edited_config), Settings().size, load(),
            pathlib.Path("data", f"file{{n % 2}}.txt").read_text(), os.environ["EDITED"],
            sorted(glob.glob("list" + "ed/*")), subprocess.check_output(["cat", NAMED], text=True),
        ]
"""


def lay_out(folder, knobs, harmless):
    """`harmless` changes comments, lines and a function that nothing reaches."""
    values = knobs | {"unrelated": harmless, "padding": "\n" * harmless}
    for name, source in {"helpers": HELPERS, "config": CONFIG, "lazy": LAZY, "main": MAIN}.items():
        write(folder / f"edited_{name}.py", source.format(**values))
    texts = {"data/file0.txt": "same", "data/file1.txt": knobs["file"], "named.txt": knobs["named"]}
    texts |= {"data/loader.txt": knobs["loader"], f"listed/{knobs['listed']}": ""}
    for name, text in texts.items():
        (file := folder / name).parent.mkdir(exist_ok=True)
        if not file.exists() or file.read_text() != str(text):
            file.write_text(str(text))
            os.utime(file, (knobs["listed"], sum(knobs.values())))  # two edits may share a tick
