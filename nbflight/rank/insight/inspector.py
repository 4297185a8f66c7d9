"""Answers the monitor's questions from a side thread, so that it works while the main thread is blocked."""

from __future__ import annotations

import ast
import hashlib
import reprlib
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from nbflight.protocol.inspection import Answer, Inspection, RankValue
from nbflight.protocol.messages import Question
from nbflight.protocol.states import RankState
from nbflight.rank import stacks
from nbflight.rank.insight.frame_variables import variables
from nbflight.rank.insight.summaries import KERNEL_NAMES, MISSING, attribute, summarise
from nbflight.rank.status import THREAD_PREFIX
from nbflight.recording.ring import layout
from nbflight.text.places import line_name

if TYPE_CHECKING:
    from nbflight.rank.session import Session

_MAX_TEXT = 2000
_MAX_VARIABLES = 200
_READING_S = 0.4  # A listing reads the values of tensors only for this long.
_EXPIRES_NS = 5_000_000_000  # A rank that wakes later must not run what the user has given up on.
_short = reprlib.Repr()
_short.maxstring = _short.maxother = _MAX_TEXT
_short.maxlist = _short.maxtuple = _short.maxset = _short.maxdict = 20


class _Scope(NamedTuple):
    place: str
    function: str
    own: Mapping[str, object]
    shared: Mapping[str, object]


class Inspector:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._ring = session.recorder.ring
        self._version = 0
        self._latest = 0
        self._lock = threading.Lock()

    def take_question(self) -> None:
        """In the heartbeat's thread, which must not wait for the answer."""
        version = self._ring.slot_version(layout.QUESTION)
        if version != self._version and (question := self._ring.read_question()):
            self._version = version
            self._latest = self._session.snapshots.question = question["number"]
            name = f"{THREAD_PREFIX}inspect"
            arguments = self._answer, question
            threading.Thread(target=self._session.guarded, args=arguments, name=name, daemon=True).start()

    def _answer(self, question: Question) -> None:
        request = question["inspect"]
        if request is None:
            self._session.snapshots.take()
            return
        is_asked = request["ranks"] is None or self._session.rank in request["ranks"]
        if not is_asked or time.time_ns() - question["asked_ns"] > _EXPIRES_NS:
            return
        scopes = self._scopes()
        answer = Answer(question=question["number"], frames=[scope.place for scope in scopes], values=[])
        try:
            with ExitStack() as guards:
                for library in self._session.libraries:
                    guards.enter_context(library.inspecting())
                answer["values"] = list(self._values(request, scopes))
        except BaseException as error:
            message = "" if request["only_reads"] and not isinstance(error, PermissionError) else str(error)
            text = f"{type(error).__name__}: {message}".removesuffix(": ")[:_MAX_TEXT]
            answer["values"] = [RankValue(name="", place="", text=text, identity=text, sample=[])]
        while layout.room_beside(answer) < 0:
            answer["values"].pop()
        with self._lock:
            if question["number"] == self._latest:
                self._ring.write_slot(layout.ANSWER, answer)

    def _scopes(self) -> list[_Scope]:
        """The user's frames, innermost first. Between cells there is only the namespace."""
        session = self._session
        is_running = session.status.state is RankState.RUNNING
        frames = list(stacks.outwards(stacks.main_frame())) if is_running else []
        found = [
            _scope(frame, frames[depth - 1] if depth else None)
            for depth, frame in enumerate(frames)
            if stacks.is_users(frame.f_code)
        ]
        return found or [_Scope("the top level", "<module>", session.namespace, session.namespace)]

    def _values(self, request: Inspection, scopes: list[_Scope]) -> Iterator[RankValue]:
        if expression := request["expression"].strip():
            scope = scopes[min(request["frame"], len(scopes) - 1)]
            names = {**scope.shared, **scope.own}
            tree = ast.parse(expression, "<inspect>", "eval")
            only_reads = request["only_reads"]
            value = _read(tree.body, names) if only_reads else eval(compile(tree, "<inspect>", "eval"), names)
            yield self._describe("", scope, value, shows_text=not only_reads, reads_data=True)
            return
        deadline = time.monotonic() + _READING_S
        listed = [
            (name, scope, value)
            for scope in {id(scope.own): scope for scope in scopes[request["frame"] :]}.values()
            for name, value in list(scope.own.items())
            if not name.startswith("_") and name not in KERNEL_NAMES and summarise(value)
        ]
        for name, scope, value in listed[:_MAX_VARIABLES]:
            described = self._describe(name, scope, value, False, time.monotonic() < deadline)
            yield described | {"sample": described["sample"][:: len(described["sample"]) // 32 + 1]}

    def _describe(
        self, name: str, scope: _Scope, value: Any, shows_text: bool, reads_data: bool
    ) -> RankValue:
        """A listing is saved with the notebook, so like a dump it shows no strings."""
        for library in self._session.libraries if reads_data else ():
            if tensor := library.describe_tensor(value, is_brief=bool(name)):
                return tensor | {"name": name, "place": scope.function}
        is_plain = _is_plain(value)
        text = _short.repr(value)[:_MAX_TEXT] if shows_text else summarise(value) or type(value).__name__
        identity = _digest(repr(value)) if is_plain else text
        return RankValue(name=name, place=scope.function, text=text, identity=identity, sample=[])


def _digest(text: str) -> str:
    """It is short, so that it tells values apart and gives none away."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:4]


def _scope(frame: FrameType, callee: FrameType | None) -> _Scope:
    code = frame.f_code
    place = f"{line_name(stacks.file_name(code.co_filename), frame.f_lineno or 0)} in {code.co_name}"
    return _Scope(place, code.co_name, variables(frame, callee), frame.f_globals)


def _is_plain(value: Any, depth: int = 2) -> bool:
    """True for small data whose ``repr`` runs none of the user's code."""
    if type(value) in (list, tuple, set, dict):
        parts = [*value, *(value.values() if type(value) is dict else ())] if len(value) <= 1000 else None
        return depth > 0 and parts is not None and all(_is_plain(part, depth - 1) for part in parts)
    return type(value) in (bool, float, str, bytes, type(None)) or (
        type(value) is int and abs(value) < 2**256
    )


def _read(node: ast.expr, names: Mapping[str, object]) -> Any:
    """The value of a name with attributes and items, found without running any of the program's code."""
    value = MISSING
    if isinstance(node, ast.Name):
        if node.id not in names:
            raise NameError
        value = names[node.id]
    elif isinstance(node, ast.Attribute) and not node.attr.startswith("__"):
        value = attribute(_read(node.value, names), node.attr)
    elif isinstance(node, ast.Subscript):
        owner = _read(node.value, names)
        is_literal = isinstance(node.slice, ast.Constant | ast.UnaryOp)
        key = ast.literal_eval(node.slice) if is_literal else _read(node.slice, names)
        base = next((kind for kind in (dict, list, tuple) if issubclass(type(owner), kind)), None)
        if base is dict and type(key) in (int, str):
            value = dict.get(owner, key, MISSING)
        elif base and type(key) is int:
            value = base.__getitem__(owner, key)
    if value is MISSING:
        raise PermissionError(
            "another host answers only for stored names, attributes and items. "
            "To run code there, give all hosts the same NBFLIGHT_SECRET"
        )
    return value
