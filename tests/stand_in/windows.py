"""Makes the rest of a Linux process look like Windows to trajkern, and to no other package.

It takes away the POSIX-only modules and functions, and refuses to delete or replace a file that is open or mapped.
"""

import builtins
import errno
import fcntl
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import ModuleType

MODULES = {"fcntl", "resource", "pwd", "grp", "termios", "tty", "pty", "posix", "syslog", "readline", "curses"}
NAMES = {
    "os": {
        *("fork", "forkpty", "register_at_fork", "sysconf", "confstr", "uname", "getloadavg", "nice", "killpg"),
        *("getuid", "geteuid", "getgid", "setsid", "getpgid", "wait", "WNOHANG", "sched_getaffinity", "statvfs"),
        *("pread", "pwrite", "readv", "writev", "sendfile", "fdatasync", "sync", "lockf", "mkfifo", "memfd_create"),
        *("chown", "fchown", "fchmod", "posix_fadvise", "posix_fallocate", "posix_spawn", "pathconf", "fwalk"),
        *("O_DIRECTORY", "O_NOFOLLOW", "O_NONBLOCK", "O_CLOEXEC", "O_TMPFILE", "O_SYNC", "environb", "getenvb"),
    },
    "mmap": {"MAP_PRIVATE", "MAP_SHARED", "MAP_ANONYMOUS", "PROT_READ", "PROT_WRITE", "MADV_DONTNEED"},
    "signal": {"SIGKILL", "SIGHUP", "SIGALRM", "SIGPIPE", "SIGCHLD", "SIGUSR1", "alarm", "setitimer", "pthread_kill"},
    "time": {"clock_gettime", "tzset"},
    "sys": set(),
}
_VALUES = {("os", "name"): "nt", ("sys", "platform"): "win32"}


class _Without(ModuleType):
    def __getattr__(self, name):
        if name in NAMES[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r} on Windows")
        return _VALUES.get((self.__name__, name)) or getattr(sys.modules[self.__name__], name)


def install():
    """Call it before trajkern is imported. It cannot be undone."""
    real_import, real_fsync = builtins.__import__, os.fsync

    def import_(name, globals=None, locals=None, fromlist=(), level=0):
        is_ours = (globals or {}).get("__name__", "").startswith("trajkern")
        if is_ours and name in MODULES:
            raise ModuleNotFoundError(f"No module named {name!r} on Windows")
        module = real_import(name, globals, locals, fromlist, level)
        return _Without(name) if is_ours and name in NAMES else module

    def fsync(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        real_fsync(descriptor)

    builtins.__import__, os.fsync = import_, fsync
    tempfile.gettempdir()  # which finds its folder by deleting a file that is open
    sys.addaudithook(_refuse_files_in_use)


def _refuse_files_in_use(event, arguments):
    if event not in ("os.remove", "os.rename"):
        return
    folder = os.curdir if arguments[-1] in (None, -1) else f"/proc/self/fd/{arguments[-1]}"
    for name in arguments[: len(arguments) // 2]:
        path = os.path.realpath(os.path.join(folder, os.fsdecode(name)))
        if path in _open_files() or f" {path}\n" in Path("/proc/self/maps").read_text():
            error = PermissionError(errno.EACCES, "The file is being used by another process", path)
            error.winerror = 32
            raise error


def _open_files():
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            yield os.readlink(f"/proc/self/fd/{descriptor}")
