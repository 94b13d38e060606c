"""The structure of the project: its import graph, its boundaries and its dependencies."""

import ast
import configparser
import functools
import graphlib
import re

from packaging.requirements import Requirement

from t5jax.config import aliases
from tests.support import ROOT

# A package may import only from the rows below its own.
LAYERS = [
    {"__main__", "__init__"},
    {"cli"},
    {"api"},
    {"audit"},
    {"setup"},
    {"config"},
    {"planning", "reports", "cleaning"},
    {"training"},
    {"evaluation"},
    {"inference"},
    {"checkpoints"},
    {"tasks"},
    {"data"},
    {"metrics"},
    {"model"},
    {"parallel"},
    {"vocabulary"},
    {"io", "special_ids", "settings"},
    {"errors", "__version__"},
]
PACKAGE_BY_LIBRARY = {"gin": "config", "flax.linen": "model"}


@functools.cache
def parse_modules():
    """Returns the syntax tree of each module of the package, by its dotted name."""
    trees = {}
    for path in [*(ROOT / "t5jax").rglob("*.py"), *(ROOT / "tasks").rglob("*.py")]:
        parts = path.relative_to(ROOT).with_suffix("").parts
        name = ".".join(parts if parts[0] == "t5jax" else ("t5jax", *parts))
        trees[name.removesuffix(".__init__")] = ast.parse(path.read_text())
    return trees


def iterate_nodes(node_type, outside=None):
    """Yields each node of that type with its module's name, except in the package `outside`."""
    for module, tree in parse_modules().items():
        if not (outside and f"{module}.".startswith(f"{outside}.")):
            yield from ((module, node) for node in ast.walk(tree) if isinstance(node, node_type))


def iterate_imports():
    """Yields each module with each dotted name that it imports, in functions too."""
    for module, node in iterate_nodes(ast.Import | ast.ImportFrom):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from ((module, prefix + alias.name) for alias in node.names)


def get_package(module):
    return [*module.split("."), "__init__"][1]


def test_imports_follow_the_layers():
    depth = {name: index for index, layer in enumerate(LAYERS) for name in layer}
    for module, imported in iterate_imports():
        package = get_package(module)
        if imported.startswith("t5jax.") and (other := get_package(imported)) != package:
            assert depth[other] > depth[package], (module, imported)
        for library, owner in PACKAGE_BY_LIBRARY.items():
            assert package == owner or not f"{imported}.".startswith(f"{library}."), module


def test_imports_have_no_cycle():
    modules, graph = parse_modules(), graphlib.TopologicalSorter()
    for module, imported in iterate_imports():
        target = imported if imported in modules else imported.rpartition(".")[0]
        if target in modules and target != module and imported != "t5jax.__version__":
            graph.add(module, target)
    graph.prepare()  # It raises a CycleError that lists the modules.


def test_tasks_are_not_downcast_outside_their_package():
    bases = {
        (module, node.name): {ast.unparse(base) for base in node.bases}
        for module, node in iterate_nodes(ast.ClassDef)
    }
    task_classes = {name for module, name in bases if module == "t5jax.data.task.base"}
    for _ in range(3):
        task_classes |= {name for (_, name), parents in bases.items() if parents & task_classes}
    assert len(task_classes) > 4
    for module, node in iterate_nodes(ast.Call | ast.MatchClass, outside="t5jax.data.task"):
        if isinstance(node, ast.MatchClass):
            tested_types = node.cls
        elif ast.unparse(node.func) in ("isinstance", "issubclass"):
            tested_types = node.args[1]
        else:
            continue
        names = re.findall(r"[\w.]+", ast.unparse(tested_types))
        assert task_classes.isdisjoint(names), (module, node.lineno)


def test_configuration_keys_are_strings_only_in_config():
    for module, node in iterate_nodes(ast.Constant, outside="t5jax.config"):
        # A migration names the keys that an earlier version stored, which never change.
        if module != "t5jax.checkpoints.migrations":
            assert node.value not in aliases.FIELDS, (module, node.lineno)


def test_the_model_tests_the_platform_only_in_ops():
    node_types = ast.Compare | ast.Match | ast.Subscript
    for module, node in iterate_nodes(node_types, outside="t5jax.model.ops"):
        if get_package(module) == "model":
            pattern = r"platform|default_backend|'(cpu|gpu|tpu)'"
            assert not re.search(pattern, ast.unparse(node)), (module, node.lineno)


def test_the_gin_directory_does_not_shadow_the_gin_library():
    assert not list((ROOT / "gin").rglob("*.py"))


def read_setup_config():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    return setup


def test_every_dependency_is_bounded_and_pinned_within_its_bounds():
    setup = read_setup_config()
    lists = setup["options"]["install_requires"], *setup["options.extras_require"].values()
    pins = dict(re.findall(r"(.+)==(.+)", (ROOT / "constraints.txt").read_text()))
    for requirement in map(Requirement, "\n".join(lists).split()):
        assert {bound.operator for bound in requirement.specifier} == {">=", "<"}, requirement
        assert pins[requirement.name] in requirement.specifier, requirement
    assert pins["jax-cuda13-plugin"] == pins["jax"]


def test_the_package_requires_the_python_version_that_make_installs():
    major, minor = map(int, (ROOT / ".python-version").read_text().split("."))
    expected = f">={major}.{minor},<{major}.{minor + 1}"
    assert read_setup_config()["options"]["python_requires"] == expected


def test_the_manual_lists_every_setting_and_macro():
    sections = (ROOT / "docs" / "configuration.md").read_text().split("\n## ")
    section_by_group = {section.partition("\n")[0]: section for section in sections}
    for name in aliases.FIELDS:
        group, field = name.split(".")
        assert f"`{field}`" in section_by_group[group], name
        display_name = aliases.get_display_name(name)
        assert display_name == name or f"`{display_name}`" in section_by_group[group], name
