"""A project that is drawn at random: its program, its data files, and the edits that it can get.

The program maps `job.work` over four items. Each reads one number from every table. Items 0 and 2
read the same files, and so do 1 and 3, so a later item may use what an earlier one has kept.
"""

import os
import textwrap
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from string import Template

from support.cached_project_parts import KEEPINGS, NAMINGS, OUTPUTS, READERS, ROUTES, TYPES

KEYS = (0, 1)
HELPERS_IMPORTS = {
    "at the top": ("import {helpers} as helpers", "pass"),
    "in the function": ("", "import {helpers} as helpers"),
    "by import_module": ("import importlib", "helpers = importlib.import_module('{helpers}')"),
}
JOB = """\
{comments}
import time
{top_import}

def work(item):
    {inner_import}
    numbers = [{tables}]
    helpers.save(item, numbers)
    return [item, *numbers, {values}], time.time_ns()
"""


@dataclass
class Table:
    name: str
    reader: str
    naming: str
    keeping: str
    newest: int = 0


@dataclass
class Value:
    name: str
    type: str
    route: str
    number: float = 1


def function(signature, body):
    return f"def {signature}:\n" + textwrap.indent(textwrap.dedent(body).strip(), "    ")


def fill(source, **names):
    return Template(textwrap.dedent(source)).substitute(names)


class Project:
    """Make it in the working directory. Each method in `edits` changes it, and `save` the code."""

    def __init__(self, name, random, first_reader, set_variable):
        self.job = f"{name}_job"
        self.helpers = f"{name}_helpers"
        self.items = [0, 1, 2, 3]
        self.keeps_first_item = False
        self._random = random
        self._set_variable = set_variable
        self._numbers = count(100)  # They have equal widths, so most edits keep a file's size.
        self._comments = 0
        self._unrelated = 0

        readers = [first_reader, self._draw(READERS)][: random.randint(1, 2)]
        self.tables = [
            Table(f"table{index}", reader, self._draw(NAMINGS), self._draw(KEEPINGS))
            for index, reader in enumerate(readers)
        ]
        self.values = [
            Value(f"value{index}", self._draw(TYPES), self._draw(ROUTES))
            for index in range(random.randint(1, 2))
        ]
        self.output = self._draw(OUTPUTS)
        self.helpers_import = self._draw(["at the top"] * 3 + list(HELPERS_IMPORTS))

        Path("out").mkdir()
        for table in self.tables:
            self._add_folder(table)
        self.save()

    def __str__(self):
        drawn = [*self.tables, *self.values, f"output: {self.output}", self.helpers_import]
        return "\n".join(map(str, drawn))

    @property
    def uses_import_module(self):
        return self.helpers_import == "by import_module"

    @property
    def only_computes(self):
        if self.uses_import_module:
            return False
        return all(part.only_computes for part in self._parts())

    @property
    def changes_its_globals(self):
        """What a `functools.cache` or a library keeps is no part of a function's description."""
        unchanging = (
            "nowhere",
            "a global that the import sets",
            "functools.cache",
            "DuckDB's default connection",
        )
        return any(table.keeping not in unchanging for table in self.tables)

    def save(self):
        for module, source in [(self.job, self._job()), (self.helpers, self._helpers())]:
            path = Path(f"{module}.py")
            if not path.exists() or path.read_text() != source:
                path.write_text(source)

    def changing_edits(self):
        edits = [
            self.change_content,
            self.change_content_and_restore_time,
            self.swap_files,
            self.add_newer_folder,
            self.change_value,
            self.change_type_of_number,
        ]
        if any(Path("out").iterdir()):
            edits += [self.delete_output, self.spoil_output]
        return edits

    def harmless_edits(self):
        edits = [
            self.change_nothing,
            self.add_comments,
            self.change_unrelated_function,
            self.add_unrelated_file,
            self.shuffle_items,
        ]
        # Another program is handed the whole environment.
        if not self._starts_program():
            edits.append(self.set_unrelated_variable)
        if not self._may_use_times():
            edits += [self.touch_file, self.replace_file_with_same_bytes]
        return edits

    def change_content(self):
        table = self._draw(self.tables)
        self._write(table, self._draw(KEYS))

    def change_content_and_restore_time(self):
        table = self._draw(self.tables)
        key = self._draw(KEYS)
        before = self._path(table, key).stat()
        self._write(table, key)
        os.utime(self._path(table, key), ns=(before.st_atime_ns, before.st_mtime_ns))

    def swap_files(self):
        table = self._draw(self.tables)
        self._path(table, 0).rename("spare")
        self._path(table, 1).rename(self._path(table, 0))
        Path("spare").rename(self._path(table, 1))

    def add_newer_folder(self):
        self._add_folder(self._draw(self.tables))

    def change_value(self):
        self._draw(self.values).number = next(self._numbers)

    def change_type_of_number(self):
        """Python takes 1 and 1.0 to be equal, but a result can tell them apart."""
        value = self._draw(self.values)
        other_type = float if isinstance(value.number, int) else int
        value.number = other_type(value.number)

    def delete_output(self):
        self._draw(sorted(Path("out").iterdir())).unlink()

    def spoil_output(self):
        self._draw(sorted(Path("out").iterdir())).write_text("spoiled")

    def change_nothing(self):
        pass

    def add_comments(self):
        self._comments += 1

    def change_unrelated_function(self):
        self._unrelated += 1

    def touch_file(self):
        self._any_file().touch()

    def replace_file_with_same_bytes(self):
        path = self._any_file()
        Path("spare").write_bytes(path.read_bytes())
        Path("spare").replace(path)

    def add_unrelated_file(self):
        Path(f"notes{next(self._numbers)}.txt").touch()

    def shuffle_items(self):
        start = 1 if self.keeps_first_item else 0
        shuffled = self.items[start:]
        self._random.shuffle(shuffled)
        self.items[start:] = shuffled

    def set_unrelated_variable(self):
        self._set_variable("UNRELATED", str(next(self._numbers)))

    def _starts_program(self):
        return any(table.reader == "a subprocess" for table in self.tables)

    def _may_use_times(self):
        """Nothing reports `fstat`, so code that cannot be read beforehand may use a file's time."""
        return self._starts_program() or self.uses_import_module

    def _draw(self, choices):
        return self._random.choice(list(choices))

    def _path(self, table, key):
        return Path(f"data/{table.name}/v{table.newest}/{key}.{READERS[table.reader].suffix}")

    def _any_file(self):
        return self._path(self._draw(self.tables), self._draw(KEYS))

    def _write(self, table, key):
        READERS[table.reader].write(self._path(table, key), next(self._numbers))

    def _add_folder(self, table):
        """Write a newer version of the table, and point every way of naming it there."""
        table.newest += 1
        folder = self._path(table, 0).parent
        folder.mkdir(parents=True)
        for key in KEYS:
            self._write(table, key)
        link = folder.with_name("current")
        link.unlink(missing_ok=True)
        link.symlink_to(folder.name)
        folder.with_name("index").write_text(str(folder))
        self._set_variable(f"FOLDER_{table.name}", str(folder))

    def _parts(self):
        parts = [OUTPUTS[self.output]]
        for table in self.tables:
            parts += [READERS[table.reader].part, NAMINGS[table.naming], KEEPINGS[table.keeping]]
        for value in self.values:
            parts += [TYPES[value.type], ROUTES[value.route]]
        return parts

    def _job(self):
        top_import, inner_import = HELPERS_IMPORTS[self.helpers_import]
        return JOB.format(
            comments="# A comment.\n" * self._comments,
            top_import=top_import.format(helpers=self.helpers),
            inner_import=inner_import.format(helpers=self.helpers),
            tables=", ".join(f"helpers.{table.name}(item % 2)" for table in self.tables),
            values=", ".join(f"helpers.{value.name}()" for value in self.values),
        )

    def _helpers(self):
        modules = {module for part in self._parts() for module in part.imports.split()}
        blocks = ["# A comment.\n" * self._comments]
        blocks += [f"import {module}" for module in sorted(modules | {"threading"})]
        blocks.append("LOCK = threading.Lock()")
        blocks.append(function("unrelated()", f"return {self._unrelated}"))
        blocks.append(function("save(item, numbers)", OUTPUTS[self.output].source))
        for table in self.tables:
            reader = READERS[table.reader]
            load = f"return read_$name(path_$name(f'{{key}}.{reader.suffix}'))"
            pieces = [
                function("path_$name(file)", NAMINGS[table.naming].source),
                function("read_$name(path)", reader.part.source),
                function("load_$name(key)", load),
                KEEPINGS[table.keeping].source,
            ]
            blocks += [fill(piece, name=table.name, newest=table.newest) for piece in pieces]
        for value in self.values:
            expression = fill(TYPES[value.type].source, n=value.number)
            blocks.append(fill(ROUTES[value.route].source, name=value.name, value=expression))
        return "\n\n".join(blocks) + "\n"
