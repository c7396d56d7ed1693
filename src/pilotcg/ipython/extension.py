"""An IPython extension: a memory warning stops the running cell as the stop button does, and says why."""

from __future__ import annotations

import asyncio
import ctypes
import faulthandler
import gc
import os
import signal
import sys
import threading
import time
import traceback
from types import FrameType, TracebackType
from typing import Any

from pilotcg import payload
from pilotcg.ipython import variables, words
from pilotcg.linux import proc

_SECONDS_TO_HEAR = 0.05
_STILL_FULL = 0.8


class MemoryInterrupt(KeyboardInterrupt):
    """Raised in a cell near the limit. As with the stop button, `except Exception` does not swallow it."""

    def _render_traceback_(self) -> list[str]:
        return [f"MemoryInterrupt: {self}"]  # a full traceback would need memory that is not there


def _explain(memory: payload.Memory | None) -> str:
    if memory and memory.evicting:
        return f"pilotcg: {words.EVICTING}"
    figures = f": it uses {words.use(memory.used, memory.limit)}" if memory else ""
    return f"{words.INTERRUPTED}{figures}.\nYour variables are kept."


def _give_back_free_memory(shell: Any) -> None:
    # The last error's traceback keeps alive whatever the failed call was working on, such as a deleted DataFrame.
    for name in ("last_exc", "last_type", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
    shell.InteractiveTB.tb = None
    gc.collect()
    # glibc keeps freed memory for later use, and until it is trimmed that still counts against the limit.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _is_users_code(shell: Any, frame: FrameType | None) -> bool:
    """An exception in the kernel's own machinery would end the kernel."""
    return any(each.f_code is shell.run_code.__code__ for each, _ in traceback.walk_stack(frame))


def _interrupt_children() -> None:
    """The stop button signals the kernel's whole process group."""
    for process in filter(None, map(proc.Process.find, proc.descendants(os.getpid()))):
        try:
            if os.getpgid(process.pid) == os.getpgrp():
                process.signal(signal.SIGINT)
        except ProcessLookupError:
            pass


def _interrupt_pools(older: set[int]) -> None:
    """An interrupted `with ThreadPoolExecutor()` waits for its tasks, as pandas's does, and they go on growing."""
    for thread, frame in sys._current_frames().items():
        stack = (each.f_code for each, _ in traceback.walk_stack(frame))
        in_pool = any(c.co_name == "run" and c.co_filename.endswith("futures/thread.py") for c in stack)
        if in_pool and thread not in older:
            raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
            raise_in(ctypes.c_ulong(thread), ctypes.py_object(MemoryInterrupt))


class _Guard:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._is_running_a_cell = False
        loss = os.environ.pop(words.LOSS_VARIABLE, None)
        self._to_say = loss and f"pilotcg: {loss}"
        self._is_short = False  # it has been warned, and has not freed much since
        self._has_shown_memory = False  # in this cell
        self._turn = threading.Lock()  # whoever gets it interrupts the cell; it is given back for the next
        self._heard = threading.Event()
        self._older_threads: set[int] = set()

    def before_cell(self, *_: object) -> None:
        self._say()
        payload.rearm()
        self._has_shown_memory = False
        self._older_threads = set(sys._current_frames())
        self._turn, self._is_running_a_cell = threading.Lock(), True

    def after_cell(self, result: Any = None) -> None:
        self._is_running_a_cell = False
        variables.forget_flushed_outputs(self._shell)
        if self._turn.locked():
            self._let_go_of(getattr(result, "error_in_exec", None))
            self._to_say = self._to_say and self._with_advice(self._to_say)
            self._say()  # unless the MemoryInterrupt has: a library may have swallowed or replaced it
        elif self._is_short and not self._has_shown_memory:
            self._remind()

    def _with_advice(self, text: str) -> str:
        if words.EVICTING in text:
            return text
        largest, memory = variables.largest(self._shell), payload.memory()
        if memory and memory.share < _STILL_FULL:
            lines = [
                words.temporary_data(memory.used, memory.limit),
                *[words.holders(largest)] * bool(largest),
            ]
            return "\n".join([text, *lines])
        return f"{text}\n{words.holders(largest)}"

    def _remind(self) -> None:
        """`del` may have freed nothing, and the next large allocation would then be the kernel's last."""
        _give_back_free_memory(self._shell)
        memory = payload.memory()
        self._is_short = memory is not None and memory.share >= _STILL_FULL
        if memory and self._is_short:
            self._to_say = self._with_advice(
                f"pilotcg: The kernel still uses {words.use(memory.used, memory.limit)}."
            )
            self._say()

    def memory_magic(self, line: str) -> None:
        """Show how much memory this kernel uses, its limit, and the variables that hold the most."""
        self._has_shown_memory = True
        _give_back_free_memory(self._shell)
        if (memory := payload.memory()) is None:
            print("pilotcg does not answer, so this kernel's use and limit are not known.")
            return
        print(f"This kernel uses {words.use(memory.used, memory.limit)}.")
        if largest := variables.largest(self._shell):
            print(words.holders(largest))

    def _say(self) -> None:
        if self._to_say:
            print(self._to_say, file=sys.stderr, flush=True)
            self._to_say = None

    def _let_go_of(self, error: BaseException | None) -> None:
        """Its traceback holds the interrupted functions' variables, which is where the memory went."""
        while error:
            traceback.clear_frames(error.__traceback__)
            error = error.__context__
        _give_back_free_memory(self._shell)

    def show(self, shell: Any, kind: type, error: BaseException, trace: TracebackType, **_: object) -> None:
        """An interrupted or cancelled cell. IPython's own traceback takes time and memory that are not there."""
        if not self._turn.locked():
            shell.showtraceback((kind, error, trace), running_compiled_code=True)
            return
        self._let_go_of(error)
        shown, self._to_say = MemoryInterrupt(self._with_advice(self._to_say or str(error))), None
        shell._showtraceback(MemoryInterrupt, shown, shown._render_traceback_())

    def _stop_helpers(self) -> None:
        _interrupt_pools(self._older_threads)
        _interrupt_children()
        self._is_short, self._to_say = True, _explain(payload.memory())

    def on_warning(self, number: int, frame: FrameType | None) -> None:
        self._heard.set()
        if not self._is_running_a_cell:
            self._is_short = True
        elif self._turn.acquire(blocking=False):
            self._stop_helpers()
            stop_button = signal.getsignal(signal.SIGINT)
            if stop_button is not signal.default_int_handler and callable(stop_button):
                stop_button(signal.SIGINT, frame)  # as in a cell with `await`, which is cancelled
            elif _is_users_code(self._shell, frame):
                raise MemoryInterrupt(self._to_say)

    def watch_for_deaf_libraries(self, warnings: int) -> None:
        """Python handlers wait while a library computes, but some libraries listen for the stop button themselves."""
        while os.read(warnings, 1 << 16):
            is_unheard = not self._heard.wait(_SECONDS_TO_HEAR)
            if is_unheard and self._is_running_a_cell and self._turn.acquire(blocking=False):
                self._stop_helpers()
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(_SECONDS_TO_HEAR)
            os.set_blocking(warnings, False)
            try:
                os.read(warnings, 1 << 16)  # the rest of what this warning wrote
            except BlockingIOError:
                pass
            os.set_blocking(warnings, True)
            self._heard.clear()


def _end_with(server: proc.Process) -> None:
    """A plain kernel watches its parent, but here that is the supervisor."""
    while server.is_alive():
        time.sleep(1)
    os._exit(1)


def load_ipython_extension(shell: Any) -> None:
    guard = _Guard(shell)
    shell.events.register("pre_run_cell", guard.before_cell)
    shell.events.register("post_run_cell", guard.after_cell)
    shell.set_custom_exc((KeyboardInterrupt, asyncio.CancelledError), guard.show)
    shell.register_magic_function(guard.memory_magic, magic_name="memory")
    _follow_the_server()
    if number := payload.warning_signal():
        signal.signal(number, guard.on_warning)
        # faulthandler writes to the pipe in the signal handler itself, whatever the main thread is doing.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        faulthandler.register(number, writer, all_threads=False, chain=True)
        threading.Thread(target=guard.watch_for_deaf_libraries, args=(reader,), daemon=True).start()


def _follow_the_server() -> None:
    supervisor = proc.stat(os.getppid())
    server = proc.Process.find(supervisor.parent) if supervisor else None
    if server and os.environ.get("JPY_PARENT_PID") == str(server.pid):
        threading.Thread(target=_end_with, args=(server,), daemon=True).start()
