"""Functions that raise exceptions which plain pickle would lose or change.

Each function takes the URL of a server that answers every request with 503.
"""

import dataclasses
import errno
import json
import sqlite3
import subprocess
import sys
import threading
import urllib.request

RAISERS = {}


def raiser(fn):
    RAISERS[fn.__name__] = fn
    return fn


@dataclasses.dataclass(frozen=True)
class Key:
    number: int


class OddConstructorError(Exception):
    def __init__(self, *, code, reason):
        super().__init__(f"{code} because {reason}")
        self.code = code


class OddNewError(LookupError):
    def __new__(cls, first, second):
        return super().__new__(cls)

    def __init__(self, first, second):
        super().__init__(first + second)


class SlottedError(Exception):
    __slots__ = ("code", "empty", "unset")

    def __init__(self):
        self.code = 7
        self.empty = None


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


class FalseError(Exception):
    def __len__(self):
        return 0


class RefusedError(OSError):
    errno = 0


class NumberedGroup(ExceptionGroup):
    def __new__(cls, errors, number):
        group = super().__new__(cls, f"batch {number}", errors)
        group.number = number
        return group


@raiser
def urllib_status(url):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url)


@raiser
def object_as_key(url):
    {}[Key(3)]


@raiser
def odd_constructor(url):
    raise OddConstructorError(code=4, reason="so")


@raiser
def odd_new(url):
    raise OddNewError(1, 2)


@raiser
def slots(url):
    raise SlottedError


@raiser
def frozen(url):
    raise FrozenError(5)


@raiser
def false(url):
    raise ValueError("outer") from FalseError("inner")


@raiser
def unpicklable_attribute(url):
    error = OddConstructorError(code=4, reason="so")
    error.details = {"lock": threading.Lock(), "count": 2}
    raise error


@raiser
def missing_file(url):
    raise FileNotFoundError(errno.ENOENT, "No such file", "from.txt", None, "to.txt")


@raiser
def blocked_write(url):
    raise BlockingIOError(errno.EAGAIN, "Try again", 12)


@raiser
def overridden_field(url):
    error = RefusedError("refused")
    error.errno = 111
    raise error


@raiser
def undecodable(url):
    b"ab\xff".decode()


@raiser
def bad_syntax(url):
    compile("1 +* 2", "formula", "eval")


@raiser
def group(url):
    member = OddConstructorError(code=4, reason="so")
    member.add_note("a member's note")
    raise NumberedGroup([member, ExceptionGroup("inner", [KeyError(Key(1))])], 9)


@raiser
def chained(url):
    try:
        try:
            odd_constructor(url)
        except OddConstructorError as error:
            raise KeyError(Key(1)) from error
    except KeyError:
        raise ValueError("last") from None


@raiser
def requests_status(url):
    import requests

    with requests.Session() as session:
        session.trust_env = False
        session.get(url).raise_for_status()


@raiser
def requests_hang_up(url):
    import requests

    with requests.Session() as session:
        session.trust_env = False
        session.get(f"{url}/hang-up")


@raiser
def httpx_status(url):
    import httpx

    httpx.get(url, trust_env=False).raise_for_status()


def s3_client(url):
    import botocore.config
    import botocore.session

    return botocore.session.Session().create_client(
        "s3",
        region_name="us-east-1",
        endpoint_url=url,
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
        config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}),
    )


@raiser
def botocore_status(url):
    s3_client(url).get_object(Bucket="bucket", Key="key")


@raiser
def botocore_parameters(url):
    s3_client(url).get_object(Bucket="bucket")


def no_such_key(url):
    raise s3_client(url).exceptions.NoSuchKey({"Error": {"Code": "NoSuchKey"}}, "GetObject")


@raiser
def pydantic_invalid(url):
    from typing import Annotated

    from pydantic import AfterValidator, TypeAdapter
    from pydantic_core import PydanticCustomError

    def refuse(value):
        raise OddValueError(code=value)

    def refuse_in_own_words(value):
        raise PydanticCustomError("too_odd", "{value} is too odd", {"value": value})

    refused = Annotated[int, AfterValidator(refuse)]
    refused_in_own_words = Annotated[int, AfterValidator(refuse_in_own_words)]
    TypeAdapter(tuple[int, refused, refused_in_own_words]).validate_python(["x", 1, 3])


class OddValueError(ValueError):
    def __init__(self, *, code):
        super().__init__(f"code {code}")


@raiser
def failed_program(url):
    subprocess.run([sys.executable, "-Sc", "print(1); 1 / 0"], check=True, capture_output=True)


@raiser
def sqlite_syntax(url):
    connection = sqlite3.connect(":memory:")
    try:
        connection.execute("select * from missing")
    finally:
        connection.close()


@raiser
def sqlalchemy_syntax(url):
    import sqlalchemy

    engine = sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.NullPool)
    with engine.connect() as connection:
        connection.execute(sqlalchemy.text("select :n from missing"), {"n": 1})


@raiser
def bad_json(url):
    json.loads('{"a": }')
