"""Survives the SIGBUS that comes of reading a mapped page which its file no longer has.

Python's own handlers run only between bytecodes, and the faulting instruction would repeat for ever. So this
one is installed with sigaction. It may run Python because the signal is synchronous: it interrupts a loop
over the file's bytes, never the allocator or the interpreter. Windows lets nobody truncate a mapped file.
"""

import ctypes
import mmap
import os
import signal
import sys
import traceback
from collections.abc import Callable

_IS_LINUX = sys.platform == "linux"
_SA_SIGINFO = 0x4 if _IS_LINUX else 0x40
_MAP_FIXED = 0x10
_FAULT_CODES = range(1, 6)  # BUS_ADRALN and so on; the others mean that a process sent the signal


class _Information(ctypes.Structure):
    """The start of siginfo_t."""

    _fields_ = (
        ("number", ctypes.c_int),
        ("errno", ctypes.c_int),
        ("code", ctypes.c_int),
        ("sender", ctypes.c_int * (0 if _IS_LINUX else 3)),
        ("address", ctypes.c_size_t),
    )


_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_Information), ctypes.c_void_p)


class _Action(ctypes.Structure):
    """struct sigaction."""

    _fields_ = (
        ("handler", _Handler),
        ("mask", ctypes.c_uint32 * (32 if _IS_LINUX else 1)),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


def handle_bus_errors(mend: Callable[[int], Exception | None]) -> None:
    """`mend` makes an address readable and gives the error to report, or None if the fault is not its own."""
    if sys.platform not in ("linux", "darwin"):
        return
    sigaction, previous = ctypes.CDLL(None).sigaction, _Action()

    def handle(number: int, information: "ctypes._Pointer[_Information]", context: int) -> None:
        is_fault = information.contents.code in _FAULT_CODES
        if not (is_fault and (error := mend(information.contents.address))):
            sigaction(number, ctypes.byref(previous), None)  # a fault then happens again, and goes there
            if not is_fault:
                signal.raise_signal(number)
        elif not _has_interrupted_quantkit():  # which checks its files after reading them
            # Other code would take the zeros for data, and no exception can be raised in it from here.
            try:
                os.write(2, f"Error: {error}\n".encode(errors="backslashreplace"))
            finally:
                os._exit(1)

    handler = _Handler(handle)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handler))  # the system keeps only its address
    sigaction(signal.SIGBUS, ctypes.byref(_Action(handler, flags=_SA_SIGINFO)), ctypes.byref(previous))


def _has_interrupted_quantkit() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(name.startswith("quantkit.") and name != __name__ for name in modules)


def map_zeros(address: int, size: int) -> bool:
    """In place of what is mapped there."""
    function = ctypes.CDLL(None).mmap
    function.restype = ctypes.c_size_t
    function.argtypes = (ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED
    return bool(function(address, size, mmap.PROT_READ, flags, -1, 0) == address)
