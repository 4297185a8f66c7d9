"""``%flight`` and ``%%ranks``. What a command needs is imported when it is first used."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class

from nbflight.errors import Aborted, FlightError
from nbflight.notebook.cells import CellTracker
from nbflight.notebook.magics.completion import Completion
from nbflight.notebook.magics.syntax import parse
from nbflight.notebook.output.failures import concise
from nbflight.notebook.own_groups import OwnGroups
from nbflight.notebook.screen import Screen

if TYPE_CHECKING:
    from nbflight.notebook.magics.commands import Commands


@magics_class
class FlightMagics(Magics):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._screen = Screen()
        self._own_groups = OwnGroups(self._screen)
        self._cells = CellTracker(shell, self._own_groups.begin_cell, self._own_groups.end_cell)
        self._completion = Completion(
            shell, lambda: self._commands.free_kernel if self._has_commands else None
        )
        self._plain_debug = shell.find_line_magic("debug")
        self._line_magics = shell.magics_manager.magics["line"]
        self._line_magics["debug"] = self._debug

    @property
    def _has_commands(self) -> bool:
        return "_commands" in vars(self)

    def _debug(self, line: str = "", **options: Any) -> None:
        """IPython's ``%debug``. After a ``%%ranks`` cell has failed, it opens on the rank to blame."""
        with _concise_errors():
            if not line.strip() and self._has_commands and self._commands.debug_culprit(self._cells.current):
                return
        self._plain_debug(line, **options)

    # IPython reads these from a magic.
    _debug.needs_local_scope = _debug._ipython_magic_no_var_expand = True  # type: ignore[attr-defined]

    @cached_property
    def _commands(self) -> Commands:
        from nbflight.notebook.magics.commands import Commands

        return Commands(self.shell, self._screen)

    @line_magic
    def flight(self, line: str) -> None:
        """Run, watch and rescue a distributed job. ``%flight COMMAND --help`` says more.

        ::

            %flight start [-n N] [--backend auto|nccl|gloo] [--gpus 0,1] [--stall-after S] [--timeout S]
            %flight                               show the live view again
            %flight status                        each rank's state
            %flight why                           which rank and which line is at fault
            %flight inspect [EXPR] [--ranks 0,2]  EXPR on each rank; alone, the variables that differ
            %flight wait                          bring back the cell that runs in the background
            %flight dump [PATH]                   write all ranks to one file
            %flight abort                         free every rank, keeping its variables
            %flight dismiss                       clear the warnings that an abort has left
            %flight restart RANK                  replace a rank that is dead or cannot be freed
            %flight repair [--from RANK]          make DDP replicas equal again
            %flight push NAME...                  copy variables to the ranks
            %flight pull NAME... [--from RANK]    copy variables from the ranks
            %flight attach [JOB]                  watch a job that is already running
            %flight replay PATH                   show a dump
            %flight stop                          end the ranks
        """
        with _concise_errors():
            if arguments := parse(line):
                options = vars(arguments)
                getattr(self._commands, options.pop("command"))(**options)

    @cell_magic
    def ranks(self, line: str, cell: str) -> None:
        """Run the cell on the ranks that ``%flight start`` started: on all, or on a list of them.

        ``torch``, ``dist``, ``rank``, ``world_size`` and ``device`` are defined there, and variables
        last from cell to cell. The cell ends when the ranks have, and fails if one of them fails.
        With ``--background`` it ends at once, and ``%flight wait`` shows its output later.

        ::

            %%ranks 0,2-3
            print(rank, device)
        """
        with _concise_errors():
            self._commands.run_cell(line.partition("#")[0].strip(), cell, self._cells.current)

    def close(self) -> None:
        self._cells.close()
        self._own_groups.close()
        self._screen.close()
        self._completion.close()
        self._line_magics["debug"] = self._plain_debug
        if self._has_commands:
            self._commands.close()


@contextmanager
def _concise_errors() -> Iterator[None]:
    try:
        yield
    except (FlightError, Aborted) as error:
        raise concise(error) from None
