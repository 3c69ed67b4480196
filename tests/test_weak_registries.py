"""Weak containers, and sets and deques that hold a lock, have the parent's contents in a worker."""

import threading
import weakref

import pytest

from durable_core.extend.fingerprints import Policy, fingerprint
from support.processes import output_of, write

CORE = """
    import gc, weakref
    VALUES, KEYS = weakref.WeakValueDictionary(), weakref.WeakKeyDictionary()
    MEMBERS = weakref.WeakSet()
    CURRENT = LATER = None

    class Thing:
        def __init__(self, name):
            self.name = name

        def shout(self):
            return self.name.upper()

    def contents(_):
        gc.collect()
        values = [f"{key}={thing.name}" for key, thing in VALUES.items()]
        keys = [f"{thing.name}={value}" for thing, value in KEYS.items()]
        return " ".join(values + keys + sorted(thing.name for thing in MEMBERS))

    def others(_):
        gc.collect()
        return [CURRENT[0]().name, CURRENT[1]()(), CURRENT[2](), LATER["a"].name]
"""


def test_weak_containers_follow_the_parent(checked):
    script = """
        import core, weakref
        class Mine:
            name = "mine"
        a = core.Thing("a")
        core.VALUES.update(mine=Mine, a=a)
        core.KEYS[a] = 1
        core.MEMBERS.update([a, Mine])
        check(core.contents, [0])
        check(core.contents, [1])
        a.name = "b"
        check(core.contents, [0])
        del core.VALUES["a"], core.KEYS[a]
        core.MEMBERS.remove(a)
        check(core.contents, [0])

        core.CURRENT = [weakref.ref(a), weakref.WeakMethod(a.shout), weakref.ref(core.Thing(""))]
        core.LATER = weakref.WeakValueDictionary(a=a)
        check(core.others, [0])
        check(core.others, [1])

        OWN = weakref.WeakSet([a])
        check(lambda _: [thing.name for thing in OWN], [0])
    """
    assert checked(script, core=CORE) == [
        "['mine=mine a=a a=1 a mine']",
        "['mine=mine a=a a=1 a mine']",
        "['mine=mine a=b b=1 b mine']",
        "['mine=mine mine']",
        "[['b', 'B', None, 'b']]",
        "[['b', 'B', None, 'b']]",
        "[['b']]",
    ]


def test_a_weak_registry_keeps_its_order_and_the_workers_own_objects(tmp_path):
    core = """
        import weakref
        class Thing:
            def __init__(self):
                self.size = 1
        class Notes(weakref.WeakKeyDictionary):
            unit = "g"
        KINDS, NOTES, DEFAULT = weakref.WeakValueDictionary(), Notes(), Thing()
        NOTES[DEFAULT] = 1
        def work(_):
            return [list(KINDS), NOTES[DEFAULT], len(NOTES), NOTES.unit]
    """
    write(tmp_path / "core.py", core)
    write(tmp_path / "kinds.py", "import core\nclass Kind: pass\ncore.KINDS['kind'] = Kind")
    script = """
        import core
        class Mine: pass
        core.KINDS["mine"] = Mine
        import kinds
        core.NOTES.update({Mine: 0, core.DEFAULT: 2})
        core.NOTES.unit = "kg"
        print(mapped(core.work))
    """
    assert output_of(tmp_path, script) == "[[['mine', 'kind'], 2, 2, 'kg']]"


def test_collections_that_hold_a_lock_follow_the_parent(tmp_path):
    core = """
        import collections, threading
        LOCK = threading.Lock()
        SET, DEQUE = {LOCK, "old"}, collections.deque([LOCK, "old"])
        CHAIN, USER = collections.ChainMap({"lock": LOCK}), collections.UserDict(lock=LOCK)
        def work(_):
            return [
                sorted("lock" if part is LOCK else part for part in parts)
                for parts in (SET, DEQUE, CHAIN.values(), USER.values())
            ]
    """
    write(tmp_path / "core.py", core)
    script = """
        import core
        core.SET ^= {"old", "new"}
        core.DEQUE[1] = core.CHAIN["a"] = core.USER["a"] = "new"
        print(mapped(core.work, [0], ONE))
        core.SET ^= {"old", "new"}
        core.DEQUE[1] = core.CHAIN["a"] = core.USER["a"] = "old"
        print(mapped(core.work, [0], ONE))
    """
    expected = [str([[["lock", word]] * 4]) for word in ("new", "old")]
    assert output_of(tmp_path, script).splitlines() == expected


def test_a_weak_cache_of_clients_stays_the_workers_own(tmp_path):
    core = """
        import threading, weakref
        USES, OPEN = weakref.WeakKeyDictionary(), weakref.WeakSet()

        class Client:
            def __init__(self, name):
                self.name, self.lock = name, threading.Lock()
                USES[self] = 0
                OPEN.add(self)

        def make_getter():
            cache = weakref.WeakValueDictionary()
            return lambda name: cache.setdefault(name, Client(name))

        get, MAIN = make_getter(), Client("main")

        def work(name):
            return [get(name).name, USES[MAIN], MAIN in OPEN]

        def is_open(_):
            return [MAIN in OPEN, MAIN.name]
    """
    write(tmp_path / "core.py", core)
    script = """
        import core
        held = core.get("a")
        core.USES[core.MAIN] = 3
        print(mapped(core.work, ["a"]))
        core.MAIN.name = "renamed"
        print(mapped(core.is_open))
    """
    lines = output_of(tmp_path, script).splitlines()
    assert lines == ["[['a', 3, True]]", "[[True, 'renamed']]"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("core.KINDS['mine'] = Mine", "core.KINDS holds a class or a function of the script"),
        ("core.FROZEN |= {1}", "A global frozenset has changed"),
    ],
)
def test_what_cannot_reach_a_worker_is_refused(tmp_path, change, message):
    core = """
        import threading, weakref
        KINDS, FROZEN = weakref.WeakValueDictionary(), frozenset([threading.Lock()])
        def work(_):
            return len(KINDS) + len(FROZEN)
    """
    write(tmp_path / "core.py", core)
    script = f"""
        import core, threading
        class Mine:
            lock = threading.Lock()
        {change}
        print(error_of(lambda ctx: dp.map_steps(ctx, core.work, [1], workers=ONE)).message)
    """
    assert message in output_of(tmp_path, script)


@pytest.mark.parametrize("is_cautious", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda target: weakref.WeakValueDictionary(key=target),
        lambda target: weakref.WeakKeyDictionary({target: 1}),
        lambda target: weakref.WeakKeyDictionary({int: target}),
        lambda target: weakref.WeakSet([target]),
        lambda target: {target, threading.Lock()},
        weakref.ref,
    ],
)
def test_a_fingerprint_changes_with_the_targets(make, is_cautious):
    policy = Policy(is_cautious=is_cautious)
    assert fingerprint(make(str), policy) == fingerprint(make(str), policy)
    assert fingerprint(make(str), policy) != fingerprint(make(bytes), policy)
