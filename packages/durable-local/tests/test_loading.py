"""Finding a handler that lies in a package."""

import json

import pytest

from support.command_line import HEADER, cli
from support.processes import write

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.mark.slow
@pytest.mark.parametrize("has_init", [True, False])
@pytest.mark.parametrize("imported", [".prices", "shop.orders.prices"])
def test_a_handler_in_a_package_loads_and_resumes(tmp_path, has_init, imported):
    (folder := tmp_path / "shop" / "orders").mkdir(parents=True)
    for each in (folder, folder.parent) * has_init:
        (each / "__init__.py").touch()
    write(folder / "prices.py", "def price(n): return 7 * n")
    source = f"""
    from {imported} import price
    def work(n): return price(n)
    @durable
    def handler(event, ctx):
        return dp.map_steps(ctx, work, [1], workers=dp.Processes(1)).results()
    """
    write(folder / "app.py", HEADER + source)
    for target in ("shop/orders/app.py", "shop.orders.app:handler"):
        assert json.loads(cli("run", target).stdout) == [7]


@pytest.mark.slow
def test_a_run_that_knew_a_packages_module_by_its_bare_name_goes_on(tmp_path):
    (tmp_path / "shop").mkdir()
    source = """
    import dataclasses
    @dataclasses.dataclass
    class Order:
        n: int
    class Declined(Exception): pass
    def charge(): raise Declined
    @durable
    def handler(event, ctx):
        order = ctx.step(lambda: Order(7))
        try:
            ctx.step(charge, retry=Retry.never())
        except Exception as error:
            ctx.create_callback(name="ok").result()
            return error.caused_by(Declined) and order.n
    """
    write(tmp_path / "shop" / "app.py", HEADER + source)
    cli("run", "shop/app.py", "--name", "r", code=3)
    (tmp_path / "shop" / "__init__.py").touch()
    cli("callback", "succeed", "r", "ok")
    assert cli("resume", "r").stdout == "7\n"
