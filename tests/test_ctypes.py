"""A function that calls a C library through ctypes works in a worker as it does in a loop."""

import textwrap

import pytest

from support.processes import output_of

NATIVE = """
    import ctypes, ctypes.util
    from ctypes import POINTER, c_char_p, c_double, c_int

    LIBC = ctypes.CDLL(ctypes.util.find_library("c"), use_errno=True)
    LIBM = ctypes.CDLL(ctypes.util.find_library("m"))
    LIBM.sqrt.argtypes = [c_double]
    LIBM.sqrt.restype = c_double

    frexp = LIBM["frexp"]
    frexp.argtypes = [c_double, POINTER(c_int)]
    frexp.restype = c_double

    LIBC.chdir.errcheck = lambda result, *_: ctypes.get_errno()

    class Division(ctypes.Structure):
        _fields_ = [("quotient", c_int), ("remainder", c_int)]

    class Node(ctypes.Structure):
        pass

    Node._fields_ = [("value", c_int), ("next", POINTER(Node))]
    LIBC.div.restype = Division
    Triple = c_int * 3

    @ctypes.CFUNCTYPE(c_int, POINTER(c_int), POINTER(c_int))
    def descending(left, right):
        return right[0] - left[0]

    def work(n):
        exponent = c_int()
        fraction = frexp(n, ctypes.byref(exponent))
        numbers = Triple(1, n, 5)
        LIBC.qsort(numbers, 3, ctypes.sizeof(c_int), descending)
        node = Node(1, ctypes.pointer(Node(n)))
        return [
            LIBC.abs(-n),
            LIBM.sqrt(n),
            [fraction, exponent.value],
            LIBC.chdir(b"/no/such/folder"),
            LIBC.div(n, 5).remainder,
            list(numbers),
            node.next[0].value,
        ]
"""
EXPECTED = "[[16, 4.0, [0.5, 5], 2, 1, [16, 5, 1], 16]]"


@pytest.mark.slow
def test_a_scripts_libraries_functions_and_types_work(checked):
    assert checked(textwrap.dedent(NATIVE) + "check(work, [16])") == [EXPECTED]


@pytest.mark.slow
def test_a_modules_libraries_work_and_follow_what_the_script_has_set(checked):
    script = """
        import ctypes, native
        check(native.work, [16])
        native.LIBC.abs.restype = ctypes.c_bool
        check(native.work, [16])
        check(native.LIBM.sqrt, [9])
    """
    changed = EXPECTED.replace("[[16,", "[[True,")
    assert checked(script, native=NATIVE) == [EXPECTED, changed, "[3.0]"]


def test_numpys_pointer_types_work(checked):
    script = """
        import ctypes, numpy
        strlen = ctypes.CDLL(None).strlen
        strlen.argtypes = [numpy.ctypeslib.ndpointer(numpy.uint8)]
        check(lambda n: strlen(numpy.array([1] * n + [0], numpy.uint8)), [3])
    """
    assert checked(script) == ["[3]"]


def test_a_function_that_is_only_an_address_is_refused_by_name(tmp_path):
    script = """
        import ctypes
        address = ctypes.cast(ctypes.CDLL(None).abs, ctypes.c_void_p).value
        absolute = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(address)
        work = lambda n: absolute(n)
        print(error_of(lambda ctx: dp.map_steps(ctx, work, [1], workers=ONE)).message)
    """
    message = output_of(tmp_path, script)
    assert "the variable `absolute`" in message
    assert "made from an address" in message
