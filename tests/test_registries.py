"""A registry that other modules or the script have filled is the same in a worker."""

import pytest

from support.processes import output_of, write

LABELS = """
    import functools

    def shouting(fn):
        return functools.wraps(fn)(lambda value: fn(value).upper())

    @functools.singledispatch
    def label(value):
        return "thing"

    @shouting
    @functools.singledispatch
    def loud(value):
        return "thing"

    class Printer:
        @functools.singledispatchmethod
        def show(self, value):
            return "thing"

    def describe(value):
        return [label(value), loud(value), Printer().show(value)]
"""
PLUGIN = """
    import labels
    WORD = "number"

    @labels.label.register
    def _(value: int):
        return WORD

    @labels.loud.register
    def _(value: int):
        return WORD

    @labels.Printer.show.register
    def _(self, value: int):
        return WORD

    @labels.label.register
    def _(value: list):
        return [labels.label(element) for element in value]
"""


@pytest.mark.slow
def test_singledispatch_knows_what_was_registered_elsewhere(checked):
    script = """
        import labels, plugin
        check(labels.describe, [1, "a"])
        check(labels.label, [[1, "a"]])
        check(labels.Printer().show, [1, "a"])

        class Point:
            pass

        labels.label.register(Point, lambda value: NAME)
        labels.loud.register(Point, lambda value: NAME)
        labels.Printer.show.register(Point, lambda self, value: NAME)
        for NAME in ("point", "dot"):
            check(labels.describe, [Point()])
        plugin.WORD = "digit"
        check(labels.describe, [1])
    """
    assert checked(script, labels=LABELS, plugin=PLUGIN) == [
        "[['number', 'NUMBER', 'number'], ['thing', 'THING', 'thing']]",
        "[['number', 'thing']]",
        "['number', 'thing']",
        "[['point', 'POINT', 'point']]",
        "[['dot', 'DOT', 'dot']]",
        "[['digit', 'DIGIT', 'digit']]",
    ]


def test_a_table_of_functions_has_the_plugins_and_the_scripts(checked):
    script = """
        import table, plugin
        table.HANDLERS["scaled"] = lambda: FACTOR
        for FACTOR in (2, 3):
            check(table.call, ["one", "scaled"])
    """
    table = "HANDLERS = {}\ndef call(name): return HANDLERS[name]()"
    plugin = "import table\ntable.HANDLERS['one'] = lambda: 1"
    assert checked(script, table=table, plugin=plugin) == ["[1, 2]", "[1, 3]"]


@pytest.mark.slow
def test_a_class_knows_its_subclasses_and_what_was_registered_with_it(checked):
    shapes = """
        import abc

        class Shape:
            pass

        class Sized(abc.ABC):
            pass

        def names(_):
            return [cls.__name__ for cls in Shape.__subclasses__()]

        def is_sized(value):
            return isinstance(value, Sized)
    """
    plugin = "import shapes\nclass Circle(shapes.Shape): pass\nshapes.Sized.register(str)"
    script = """
        import gc, shapes, plugin

        class Square(shapes.Shape):
            pass

        class Base: pass
        class First(Base): pass
        class Second(Base): pass

        def own_names(_):
            gc.collect()
            return [Second.__name__, *(cls.__name__ for cls in Base.__subclasses__())]

        check(shapes.names, [0])
        check(shapes.is_sized, ["a", 1])
        check(own_names, [0])
    """
    assert checked(script, shapes=shapes, plugin=plugin) == [
        "[['Circle', 'Square']]",
        "[True, False]",
        "[['Second', 'First', 'Second']]",
    ]


@pytest.mark.slow
def test_a_plugin_that_an_item_imports_is_not_registered_twice(checked):
    script = """
        import names, plugin
        check(names.listed, [0, plugin.Item(), 0])
    """
    names = "NAMES = []\ndef listed(_): return ','.join(NAMES)"
    plugin = "import names\nnames.NAMES.append('a')\nclass Item: pass"
    assert checked(script, names=names, plugin=plugin) == ["['a', 'a', 'a']"]


def test_a_plugin_may_register_what_cannot_be_pickled(tmp_path):
    core = """
        import functools, weakref
        HANDLERS, KINDS = {}, weakref.WeakValueDictionary()
        label = functools.singledispatch(lambda value: "thing")
        def work(n):
            return [HANDLERS[int](), label(n), list(KINDS)]
    """
    plugin = """
        import core, threading
        LOCK = threading.Lock()
        core.HANDLERS[int] = lambda: LOCK.locked()
        core.label.register(int, lambda value: LOCK.locked())
    """
    write(tmp_path / "core.py", core)
    write(tmp_path / "plugin.py", plugin)
    write(tmp_path / "kinds.py", "import core\nclass Kind: pass\ncore.KINDS['kind'] = Kind")
    output = output_of(tmp_path, "import core, kinds, plugin\nprint(mapped(core.work))")
    assert output == "[[False, False, ['kind']]]"


def test_the_plugins_of_a_weak_registry_are_found_at_any_depth_of_the_stack(tmp_path):
    write(tmp_path / "core.py", "import weakref\nKINDS = weakref.WeakValueDictionary()")
    write(tmp_path / "kinds.py", "import core\nclass Kind: pass\ncore.KINDS['kind'] = Kind")
    script = """
        import core, kinds
        from durable_core.extend.fingerprints import Variable
        from durable_parallel._wire.variables import Variables

        def plugins_at(depth):
            if depth:
                return plugins_at(depth - 1)
            variable = Variable("core", "", "KINDS")
            return Variables(bool).describe(variable, (), lambda _: (None, False, False)).modules

        print([plugins_at(depth) for depth in range(40)])
    """
    assert output_of(tmp_path, script) == str([["kinds"]] * 40)


def test_a_registration_that_cannot_reach_a_worker_is_refused_by_name(tmp_path):
    write(tmp_path / "labels.py", LABELS)
    script = """
        import labels, threading
        LOCK = threading.Lock()
        labels.label.register(int, lambda value: LOCK.locked())
        print(error_of(lambda ctx: dp.map_steps(ctx, labels.describe, [1], workers=ONE)).message)
    """
    assert "labels.label has for builtins:int cannot be sent" in output_of(tmp_path, script)


def test_a_function_whose_code_was_replaced_runs_the_new_code(checked):
    prices = """
        def taxed(amount):
            return amount + 1

        class Till:
            def total(self, amount):
                return amount + 2
    """
    script = """
        import prices
        check(prices.taxed, [10])
        prices.taxed.__code__ = (lambda amount: amount * 100).__code__
        prices.Till.total.__code__ = (lambda self, amount: amount * 200).__code__
        check(prices.taxed, [10])
        check(lambda amount: prices.Till().total(amount), [10])
    """
    assert checked(script, prices=prices) == ["[11]", "[1000]", "[2000]"]
