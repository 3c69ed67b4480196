"""The pieces of source from which the cache's property test puts a program together.

In each piece, `$name` is the name of what it defines, so that one program can hold several.
"""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple


class Part(NamedTuple):
    source: str
    imports: str = ""
    """The modules that it needs, with spaces between them."""
    only_computes: bool = True
    """Whether the manual promises reuse without `inputs`, where workers are not watched."""


def write_text(path, number):
    path.write_text(str(number))


def write_npy(path, number):
    import numpy

    numpy.save(path, [number])


def write_parquet(path, number):
    import polars

    polars.DataFrame({"n": [number]}).write_parquet(path)


def write_database(path, number):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("PRAGMA synchronous = OFF")
        database.execute("CREATE TABLE IF NOT EXISTS numbers (n)")
        database.execute("DELETE FROM numbers")
        database.execute("INSERT INTO numbers VALUES (?)", [number])


class Reader(NamedTuple):
    part: Part
    """The body of a function that returns the number in the file at `path`."""
    suffix: str
    write: Callable


_DUCKDB = """
with duckdb.connect() as database:
    return database.sql(f"SELECT n FROM '{path}'").fetchall()[0][0]
"""
_SQLITE = """
with contextlib.closing(sqlite3.connect(path)) as database:
    return database.execute("SELECT n FROM numbers").fetchone()[0]
"""
READERS = {
    "Python": Reader(Part("with open(path) as f:\n    return int(f.read())"), "txt", write_text),
    "NumPy": Reader(Part("return int(numpy.load(path)[0])", "numpy"), "npy", write_npy),
    "pandas": Reader(
        Part("return int(pandas.read_parquet(path).n[0])", "pandas", False),
        "parquet",
        write_parquet,
    ),
    "Polars": Reader(
        Part("return polars.scan_parquet(path).collect().item()", "polars", False),
        "parquet",
        write_parquet,
    ),
    "DuckDB": Reader(Part(_DUCKDB, "duckdb", False), "parquet", write_parquet),
    "SQLite": Reader(Part(_SQLITE, "contextlib sqlite3", False), "db", write_database),
    "a subprocess": Reader(
        Part("return int(subprocess.check_output(['cat', path]))", "subprocess", False),
        "txt",
        write_text,
    ),
}

# A table's files lie in data/$name/v1, data/$name/v2 and so on. Each of these is the body of a
# function that returns the path of `file` in the newest of those folders.
NAMINGS = {
    "an f-string": Part("return f'data/$name/v$newest/{file}'"),
    "pathlib": Part("return pathlib.Path('data', '$name', 'v' + str($newest)) / file", "pathlib"),
    "__file__": Part(
        "return os.path.join(os.path.dirname(__file__), 'data/$name/v$newest', file)", "os"
    ),
    "a variable": Part("return os.environ['FOLDER_$name'] + '/' + file", "os"),
    "a listing": Part("return f'data/$name/{max(os.listdir(\"data/$name\"))}/{file}'", "os"),
    "a glob": Part("return max(glob.glob('data/$name/v*/' + file))", "glob", False),
    "a link": Part("return 'data/$name/current/' + file"),
    "an index": Part("with open('data/$name/index') as f:\n    return f.read() + '/' + file"),
    "a search": Part(
        """
        number = 1
        while os.path.exists(f'data/$name/v{number + 1}'):
            number += 1
        return f'data/$name/v{number}/{file}'
        """,
        "os",
        False,
    ),
}

# Each defines `$name(key)`, which returns what `load_$name(key)` did.
KEEPINGS = {
    "nowhere": Part("def $name(key):\n    return load_$name(key)"),
    "functools.cache": Part(
        "@functools.cache\ndef $name(key):\n    return load_$name(key)", "functools"
    ),
    "a global dict": Part(
        """
        KEPT_$name = {}
        def $name(key):
            if key not in KEPT_$name:
                KEPT_$name[key] = load_$name(key)
            return KEPT_$name[key]
        """
    ),
    "a global that is set once": Part(
        """
        KEPT_$name = None
        def $name(key):
            global KEPT_$name
            if KEPT_$name is None:
                KEPT_$name = [load_$name(0), load_$name(1)]
            return KEPT_$name[key]
        """
    ),
    "a global that the import sets": Part(
        """
        KEPT_$name = [load_$name(0), load_$name(1)]
        def $name(key):
            return KEPT_$name[key]
        """
    ),
    "an attribute": Part(
        """
        class Keeper_$name:
            kept = None
            def get(self, key):
                if self.kept is None:
                    self.kept = [load_$name(0), load_$name(1)]
                return self.kept[key]
        $name = Keeper_$name().get
        """
    ),
    "an attribute with a computed name": Part(
        """
        class Keeper_$name:
            def get(self, key):
                if not hasattr(self, f'kept{key}'):
                    setattr(self, f'kept{key}', load_$name(key))
                return getattr(self, f'kept{key}')
        $name = Keeper_$name().get
        """
    ),
    "a NumPy array": Part(
        """
        KEPT_$name = numpy.zeros(2, int)
        def $name(key):
            if not KEPT_$name[key]:
                KEPT_$name[key] = load_$name(key)
            return int(KEPT_$name[key])
        """,
        "numpy",
    ),
    "a SQLite connection": Part(
        """
        LOCK_$name = threading.Lock()
        KEPT_$name = sqlite3.connect(':memory:', check_same_thread=False)
        KEPT_$name.execute('CREATE TABLE kept (key, n)')
        def $name(key):
            query = f'SELECT n FROM kept WHERE key = {key}'
            with LOCK_$name, KEPT_$name:
                if not KEPT_$name.execute(query).fetchall():
                    KEPT_$name.execute('INSERT INTO kept VALUES (?, ?)', [key, load_$name(key)])
                return KEPT_$name.execute(query).fetchall()[0][0]
        """,
        "sqlite3 threading",
        False,
    ),
    "DuckDB's default connection": Part(
        """
        def $name(key):
            query = f"SELECT getvariable('$name{key}')"
            with LOCK:
                if duckdb.execute(query).fetchall() == [(None,)]:
                    duckdb.execute(f'SET VARIABLE $name{key} = {load_$name(key)}')
                return duckdb.execute(query).fetchall()[0][0]
        """,
        "duckdb",
        False,
    ),
}

# Each is the body of a function that writes `numbers` for `item`.
OUTPUTS = {
    "none": Part("pass"),
    "text": Part("pathlib.Path(f'out/{item}.txt').write_text(str(numbers))", "pathlib"),
    "renamed into place": Part(
        """
        with open(f'out/{item}.partial', 'w') as file:
            file.write(str(numbers))
        os.replace(f'out/{item}.partial', f'out/{item}.txt')
        """,
        "os",
    ),
    "NumPy": Part("numpy.save(f'out/{item}.npy', numbers)", "numpy"),
    "Polars": Part(
        "polars.DataFrame({'n': numbers}).write_parquet(f'out/{item}.parquet')", "polars", False
    ),
    "a log": Part("with open('calls.log', 'a') as log:\n    print(item, file=log)"),
    "a temporary file": Part(
        "with tempfile.TemporaryFile('w') as file:\n    file.write(str(numbers))", "tempfile", False
    ),
}

# Each is an expression that holds the number `$n`.
TYPES = {
    "number": Part("$n"),
    "str": Part("'text $n'"),
    "bytes": Part("b'$n'"),
    "set": Part("{'red', 'green', 'blue', '$n'}"),
    "nested": Part("{'rates': [(0, $n)], 'none': None}"),
    "Decimal": Part("decimal.Decimal('$n')", "decimal"),
    "timedelta": Part("datetime.timedelta(days=$n)", "datetime"),
    "pattern": Part("re.compile('a$n')", "re"),
    "namespace": Part("types.SimpleNamespace(size=$n)", "types"),
    "array": Part("numpy.append(numpy.zeros(20_000, int), $n)", "numpy"),
    "pandas": Part("pandas.DataFrame({'a': [0] * 70 + [$n], 'b': 'text'})", "pandas", False),
    "Polars": Part("polars.Series('a', [$n])", "polars", False),
}

# Each defines `$name()`, which returns `$value`.
ROUTES = {
    "a literal": Part("def $name():\n    return $value"),
    "a global": Part("VALUE_$name = $value\ndef $name():\n    return VALUE_$name"),
    "a default": Part("def $name(value=$value):\n    return value"),
    "a closure": Part("$name = (lambda value: lambda: value)($value)"),
    "a partial": Part("$name = functools.partial(lambda value: value, $value)", "functools"),
    "a decorator": Part(
        """
        def decorate_$name(fn):
            @functools.wraps(fn)
            def wrapper():
                return fn($value)
            return wrapper
        @decorate_$name
        def $name(value):
            return value
        """,
        "functools",
    ),
    "an inherited attribute": Part(
        """
        class Base_$name:
            value = $value
        class Derived_$name(Base_$name):
            pass
        def $name():
            return Derived_$name().value
        """
    ),
    "a property": Part(
        """
        class Model_$name:
            @property
            def value(self):
                return $value
        def $name():
            return Model_$name().value
        """
    ),
    "an enum": Part(
        """
        class Level_$name(enum.Enum):
            HIGH = [$value]
        def $name():
            return Level_$name.HIGH.value[0]
        """,
        "enum",
    ),
    "a dataclass": Part(
        """
        @dataclasses.dataclass
        class Options_$name:
            value: object = dataclasses.field(default_factory=lambda: $value)
        def $name():
            return Options_$name().value
        """,
        "dataclasses",
    ),
    "a pydantic model": Part(
        """
        class Settings_$name(pydantic.BaseModel):
            values: list = [$value]
        def $name():
            return Settings_$name().values[0]
        """,
        "pydantic",
        False,
    ),
}
