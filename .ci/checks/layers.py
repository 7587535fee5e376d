#!/usr/bin/env python3
"""Checks that each module of `src/` imports only from lower layers, and that no files import each other in a cycle.

Every path is resolved through `pub use` re-exports to the file that defines the item, so `crate::Context` counts as an
import of `api/context.rs`. Comments, unit tests and re-exports that a file does not use itself are not imports.
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# Lowest layer first. Modules in the same layer must not import each other.
LAYERS = [
    "base",
    "sync",
    "metrics progress",
    "error ack",
    "channel storage",
    "checkpoint dead_letter",
    "api",
    "retry",
    "task",
    "runtime",
    "topology",
    "window journal http",
    "connector",
    "cluster monitor testing",
    "lib kit manual net sink spout state",
]
LAYER_INDEX = {
    name: index for index, layer in enumerate(LAYERS) for name in layer.split()
}

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|\bb?r(\#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL
)
UNIT_TESTS = re.compile(
    r"^#\[cfg\((?:all\()?test\b[^\n]*\nmod \w+ \{.*?^\}", re.DOTALL | re.MULTILINE
)
USE_DECLARATION = re.compile(r"(pub(?:\([^)]*\))? )?\buse ([^;]+);")
PATH = re.compile(r"(?<![\w:.])\w+(?:::\w+)*")

ItemPath = tuple[str, ...]


@dataclass
class Module:
    file: Path
    # The path that each name in a `use` declaration stands for.
    bindings: dict[str, ItemPath]
    used_paths: set[ItemPath]


def expand_use_tree(tree: str) -> Iterator[tuple[str, ItemPath]]:
    """Yields each name that the `use` tree binds, with its path."""
    prefixes = [""]
    for text, delimiter in re.findall(r"\s*([^{},]*?)\s*([{},])", tree + ","):
        if delimiter == "{":
            prefixes.append(prefixes[-1] + text)
        elif text:
            path, _, alias = (prefixes[-1] + text).partition(" as ")
            segments = tuple(path.removesuffix("::self").split("::"))
            yield (path if alias == "_" else alias or segments[-1]), segments
        if delimiter == "}":
            prefixes.pop()


def parse_module(file: Path) -> Module:
    code = UNIT_TESTS.sub("", COMMENT_OR_LITERAL.sub("", file.read_text()))
    module = Module(file, {}, set())
    for visibility, tree in USE_DECLARATION.findall(code):
        for name, path in expand_use_tree(tree):
            module.bindings[name] = path
            if not visibility:
                module.used_paths.add(path)
    body = re.sub(r"pub\([^)]*\)", "", USE_DECLARATION.sub("", code))
    module.used_paths.update(tuple(path.split("::")) for path in PATH.findall(body))
    return module


def resolve_path(
    modules: dict[ItemPath, Module], scope: ItemPath, path: ItemPath
) -> ItemPath | None:
    """Returns the module that defines `path`, as written in `scope`. Returns None for a module or an external item."""
    current = scope
    for index, segment in enumerate(path):
        binding = modules[current].bindings.get(segment)
        is_last = index == len(path) - 1
        if segment == "crate":
            current = ()
        elif segment == "super":
            current = current[:-1]
        elif (*current, segment) in modules and not (is_last and binding):
            current = (*current, segment)
        elif binding and binding != (segment,):
            return resolve_path(modules, current, binding + path[index + 1 :])
        elif segment != "self":
            return current if index > 0 else None
    return None


def find_violations(source_directory: Path) -> Iterator[str]:
    modules: dict[ItemPath, Module] = {}
    for file in sorted(source_directory.rglob("*.rs")):
        parts = file.relative_to(source_directory).with_suffix("").parts
        if "tests" not in parts:
            modules[parts[:-1] if parts[-1] in ("mod", "lib") else parts] = (
                parse_module(file)
            )
    unknown_names = {scope[0] for scope in modules if scope} - LAYER_INDEX.keys()
    if unknown_names:
        yield f"add these modules to LAYERS in {__file__}: {', '.join(sorted(unknown_names))}"
        return

    imports: dict[Path, set[Path]] = {}
    for scope, module in modules.items():
        imports[module.file] = set()
        for path in sorted(module.used_paths):
            target = resolve_path(modules, scope, path)
            if (
                target is None
                or target == scope
                or modules[target].file in imports[module.file]
            ):
                continue
            imports[module.file].add(modules[target].file)
            importer, imported = (*scope, "lib")[0], (*target, "lib")[0]
            if importer != imported and LAYER_INDEX[imported] >= LAYER_INDEX[importer]:
                yield f"{module.file} imports `{'::'.join(path)}` from `{imported}`, which is not below `{importer}`"
    yield from find_cycles(imports)


def find_cycles(imports: dict[Path, set[Path]]) -> Iterator[str]:
    """Reports cycles until none is left, removing one import from `imports` for each."""
    while True:
        try:
            graphlib.TopologicalSorter(
                {file: sorted(targets) for file, targets in imports.items()}
            ).prepare()
            return
        except graphlib.CycleError as error:
            cycle: list[Path] = error.args[1][::-1]
            imports[cycle[0]].remove(cycle[1])
            yield "import cycle: " + " -> ".join(map(str, cycle))


if __name__ == "__main__":
    sys.exit("\n".join(find_violations(Path("src"))) or None)
