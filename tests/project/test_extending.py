"""The examples of docs/extending.md, applied to a copy of the package."""

import json
import re
import shutil

import pytest

from tests import support

pytestmark = pytest.mark.slow

EXAMPLE = re.compile(
    r"Create `(\S+)`:\s+```python\n(.*?)```\s+"
    r"Register it in `(\S+)`:\s+```diff\n (.*?\n)\+(.*?\n)```",
    re.DOTALL,
)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkout")
    for name in ("t5jax", "tasks", "gin"):
        shutil.copytree(support.ROOT / name, root / name, symlinks=True)
    examples = EXAMPLE.findall((support.ROOT / "docs" / "extending.md").read_text())
    assert len(examples) == 4
    for path, code, registry_path, context_line, new_line in examples:
        assert not (root / path).exists()
        (root / path).write_text(code)
        registry = (root / registry_path).read_text()
        assert registry.count(context_line) == 1
        assert new_line.count("\n") == 1
        (root / registry_path).write_text(registry.replace(context_line, context_line + new_line))
    return root


def run_command(checkout, *arguments, **environment):
    environment["PYTHONPATH"] = str(checkout)
    return support.wait_for_exit(support.start_t5jax(*arguments, env=environment, cwd=checkout))


def test_objective_reverses_its_inputs(checkout, make_tiny_flags):
    stdout, _ = run_command(checkout, "preview", *make_tiny_flags(OBJECTIVE="reversal"), "--json")
    for example in map(json.loads, stdout.splitlines()):
        assert example["targets"][:-1] == example["inputs"][-2::-1]
    assert len(stdout.splitlines()) == 3


def test_task_trains_and_is_scored(checkout, make_tiny_flags, tmp_path):
    settings = {"TRAIN_FILES": None, "MIXTURE_OR_TASK_NAME": "addition", "Decoding__max_length": 4}
    run_command(checkout, "train", *make_tiny_flags(**settings))
    assert "eval/accuracy" in support.read_metrics(tmp_path / "run")[-1]


def test_objective_optimizer_and_kernel_train_together(checkout, make_tiny_flags, tmp_path):
    settings = {"OBJECTIVE": "reversal", "Optimizer__kind": "lion", "TRAIN_STEPS": 40}
    settings |= {"Hardware__attention": "einsum", "PRECISION": "bfloat16"}
    run_command(
        checkout, "train", *make_tiny_flags(**settings), JAX_DUMP_IR_TO=str(tmp_path / "ir")
    )
    first, *_, last = support.read_metrics(tmp_path / "run")
    assert last["learning_rate"] == pytest.approx(1e-4)
    assert last["loss"] < first["loss"]
    assert any("einsum_attention" in path.read_text() for path in tmp_path.glob("ir/*step*"))
