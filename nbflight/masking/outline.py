"""The branches, loops and jumps of a source file, with no string or comment in them."""

from __future__ import annotations

import ast
import linecache
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from nbflight.masking.source import masked_file
from nbflight.recording.control_flow import Outline, Statement

MAX_LINES = 20_000
_MAX_FILES = 512
_MAX_NAMES = 12
_MAX_SOURCE = 160
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FILLS = ("append", "extend", "add", "update", "set", "fill_", "pop", "remove", "setdefault")
Position = tuple[int, int]  # Line and column.
Span = tuple[Position, Position]


class Parsed(NamedTuple):
    outline: Outline
    spans: dict[Statement, tuple[Span, Span]]  # For each branch, its condition and its first arm.


_FILE_NAME = "<nbflight outline>"
_files: dict[str, tuple[list[str], Parsed]] = {}


def parse(file: str) -> Parsed:
    """Empty if the file is not at hand, is too long, or is not Python."""
    lines = linecache.getlines(file)
    known, parsed = _files.get(file, (None, None))
    if known is not lines or parsed is None:
        parsed = _parse(lines, masked_file(file)) if len(lines) <= MAX_LINES else Parsed((), {})
        if len(_files) >= _MAX_FILES:
            _files.clear()
        _files[file] = lines, parsed
    return parsed


def _parse(lines: list[str], masked: list[str]) -> Parsed:
    outliner = _Outliner(masked)
    try:
        outliner.visit(_tree("".join(lines) if masked else ""))
    except (SyntaxError, ValueError, RecursionError, SystemError):
        return Parsed((), {})
    return Parsed(tuple(sorted(outliner.statements, key=lambda each: each.line)), outliner.spans)


def _tree(source: str) -> ast.AST:
    # Python has given the file's warnings already. catch_warnings would also hide those of other threads.
    warnings.filterwarnings("ignore", module=_FILE_NAME)
    with suppress(SystemError):  # Some releases of Python 3.11 and 3.12 raise it if two threads parse.
        return ast.parse(source, _FILE_NAME)
    return ast.parse(source, _FILE_NAME)


class _Outliner(ast.NodeVisitor):
    def __init__(self, masked: list[str]) -> None:
        self.statements: list[Statement] = []
        self.spans: dict[Statement, tuple[Span, Span]] = {}
        self._masked = masked
        self._function = 0, len(masked)  # Its first and last line.
        self._loops: list[Statement] = []

    def _add(
        self,
        kind: str,
        node: ast.AST,
        lines: tuple[int, int],
        reads: Iterable[ast.AST | None] = (),
        sets: Iterable[str] = (),
        calls: Iterable[str] = (),
    ) -> Statement:
        (line, _), (end, _) = _span([node])
        source = "" if kind == "assign" else "".join(self._masked[line - 1 : line]).strip()[:_MAX_SOURCE]
        names = [tuple(dict.fromkeys(each))[:_MAX_NAMES] for each in (_names(*reads), sets, calls)]
        self.statements.append(Statement(kind, line, end, *lines, self._function[0], source, *names))
        return self.statements[-1]

    def _branch(
        self, kind: str, node: ast.AST, test: ast.AST, body: Sequence[ast.AST], sets: Iterable[str] = ()
    ) -> Statement:
        arm = _span(body)
        calls = _called(node) if isinstance(node, ast.expr) else ()
        statement = self._add(kind, node, (arm[0][0], arm[1][0]), [test], sets, calls)
        self.spans[statement] = _span([test]), arm
        return statement

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        outer = self._function, self._loops
        self._add("def", node, _lines(node.body), sets=[node.name])
        self._function = _lines([node])
        self._loops = []
        self.generic_visit(node)
        self._function, self._loops = outer

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_If(self, node: ast.If) -> None:
        self._branch("if", node, node.test, node.body)
        self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> None:
        if any(_called(node.body)) or any(_called(node.orelse)):
            self._branch("if", node, node.test, [node.body])
        self.generic_visit(node)

    def visit_Match(self, node: ast.Match) -> None:
        for case in node.cases:
            header = ast.Pass(lineno=case.pattern.lineno, col_offset=0, end_lineno=_lines(case.body)[1])
            self._add("if", header, _lines(case.body), [node.subject, case.guard])
        self.generic_visit(node)

    def visit_For(self, node: ast.For) -> None:
        self._visit_loop(node, self._branch("for", node, node.iter, node.body, _names(node.target)))

    def visit_While(self, node: ast.While) -> None:
        self._visit_loop(node, self._branch("while", node, node.test, node.body))

    def _visit_loop(self, node: ast.AST, loop: Statement) -> None:
        self._loops.append(loop)
        self.generic_visit(node)
        self._loops.pop()

    def visit_Try(self, node: ast.Try) -> None:
        for handler in node.handlers:
            statement = self._add("except", handler, _lines(node.body), [handler.type])
            self.spans[statement] = _span([handler]), _span(handler.body)
        self.generic_visit(node)

    def visit_Continue(self, node: ast.Continue) -> None:
        self._add("continue", node, (node.lineno + 1, self._loops[-1].last if self._loops else 0))

    def visit_Break(self, node: ast.Break) -> None:
        loop = self._loops[-1] if self._loops else None
        self._add("break", node, (loop.line, loop.last) if loop else (0, 0))

    def visit_Return(self, node: ast.Return) -> None:
        self._add("return", node, self._rest_of_function(node))
        self.generic_visit(node)

    def visit_Raise(self, node: ast.Raise) -> None:
        raised = node.exc.func if isinstance(node.exc, ast.Call) else node.exc
        self._add("raise", node, self._rest_of_function(node), [raised])

    def _rest_of_function(self, node: ast.stmt) -> tuple[int, int]:
        return self._loops[0].line if self._loops else _lines([node])[1] + 1, self._function[1]

    def visit_Assign(self, node: ast.Assign) -> None:
        self._assignment(node, node.targets, node.value)

    def visit_AugAssign(self, node: ast.AugAssign | ast.AnnAssign) -> None:
        self._assignment(node, [node.target], node.value)

    visit_AnnAssign = visit_AugAssign

    def visit_Expr(self, node: ast.Expr) -> None:
        called = node.value.func if isinstance(node.value, ast.Call) else None
        if isinstance(called, ast.Attribute) and called.attr in _FILLS:
            self._assignment(node, [called.value], node.value)
            return
        if called is not None and next(_names(called), "") in ("sys.exit", "exit", "quit", "os._exit"):
            self._add("return", node, self._rest_of_function(node))
        elif isinstance(node.value, ast.BoolOp):  # As in `rank == 0 and dist.barrier()`.
            *tests, action = node.value.values
            self._add("if", node, _lines([node]), tests, calls=_called(action))
        self.generic_visit(node)

    def _assignment(self, node: ast.stmt, targets: list[ast.expr], value: ast.expr | None) -> None:
        bases = [each.value if isinstance(each, ast.Subscript) else each for each in targets]
        self._add("assign", node, _lines([node]), [value], _names(*bases))
        self.generic_visit(node)

    def generic_visit(self, node: ast.AST) -> None:
        if isinstance(node, _COMPREHENSIONS):
            made = node.value if isinstance(node, ast.DictComp) else node.elt
            source = node.generators[0]
            if calls := list(_called(made)):
                self._add(
                    "for", node, _lines([node]), [source.iter, *source.ifs], _names(source.target), calls
                )
        super().generic_visit(node)


def _span(nodes: Sequence[ast.AST]) -> Span:
    first, last = vars(nodes[0]), vars(nodes[-1])
    return (first["lineno"], first["col_offset"]), (last["end_lineno"], last.get("end_col_offset") or 0)


def _lines(nodes: Sequence[ast.AST]) -> tuple[int, int]:
    start, end = _span(nodes)
    return start[0], end[0]


def _names(*nodes: ast.AST | None) -> Iterator[str]:
    """Each name with its attributes, such as ``self.draws.random``."""
    for node in filter(None, nodes):
        attributes: list[str] = []
        base = node
        while isinstance(base, ast.Attribute):
            attributes.insert(0, base.attr)
            base = base.value
        if isinstance(base, ast.Name):
            yield ".".join([base.id, *attributes])
        else:
            yield from _names(*ast.iter_child_nodes(base))
            yield from (f".{name}" for name in attributes)


def _called(node: ast.AST) -> Iterator[str]:
    for each in ast.walk(node):
        if isinstance(each, ast.Call):
            yield getattr(each.func, "attr", None) or getattr(each.func, "id", "")
