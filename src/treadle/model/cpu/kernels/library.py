"""Compiles the C++ files in this folder into one shared library, keeps that in the user's cache, and loads it."""

import ctypes
import hashlib
import os
import platform
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch

from treadle.errors import TreadleError
from treadle.fallbacks import fell_back
from treadle.files import cache_folder

_HERE = Path(__file__).parent
# Never add -march=native, because machines may share a cache. Never add -ffast-math, because a NaN must reach the check
# that skips its step.
_FLAGS = ["-std=c++17", "-O2", "-mfma", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
INSTRUCTIONS = {"AVX512": ["-mavx512f", "-mavx512dq", "-mavx512vl"], "AVX2": ["-mavx2"]}
_BUILD_SECONDS = 120
_CHECKSUM_BYTES = 32
_EXPORTED_FUNCTION = re.compile(r'extern "C" void (\w+)\((.*?)\)', re.DOTALL)
_NUMBER_TYPES: dict[str, type] = {"long": ctypes.c_long, "float": ctypes.c_float}


def instructions() -> str | None:
    """Return the name of the vector instructions that torch uses here, or None if the kernels are not for them."""
    name = torch.backends.cpu.get_cpu_capability()
    if platform.system() == "Linux" and name in INSTRUCTIONS:
        return name
    return None


@cache
def library() -> ctypes.CDLL:
    """Return the compiled kernels, which take addresses, integers and floats. This raises if they cannot be built."""
    instruction_set = instructions()
    assert instruction_set is not None
    flags = [*_FLAGS, *INSTRUCTIONS[instruction_set]]
    paths = sorted([*_HERE.glob("*.h"), *_HERE.glob("*.cpp")])
    texts = [path.read_text() for path in paths]

    # The name leaves out the compiler's version, so that a run keeps its bits when the compiler is upgraded or removed.
    digest = hashlib.sha256(repr((flags, platform.libc_ver(), *texts)).encode()).hexdigest()
    program = "".join(f'#include "{path.name}"\n' for path in paths if path.suffix == ".cpp")
    loaded = _load(f"{digest[:20]}.so", build=partial(_build, program, flags))

    for name, parameters in _EXPORTED_FUNCTION.findall("".join(texts)):
        function = getattr(loaded, name)
        function.restype = None
        function.argtypes = [_ctypes_type(parameter) for parameter in parameters.split(",")]
    return loaded


def _ctypes_type(parameter: str) -> type:
    """Return the type of a C++ parameter such as `const float* x` or `long rows`."""
    if "*" in parameter:
        return ctypes.c_void_p
    return _NUMBER_TYPES[parameter.split()[0]]


def _load(name: str, build: Callable[[Path], None]) -> ctypes.CDLL:
    """Load the library of this name from the cache, after building it if it is missing or damaged."""
    try:
        target = cache_folder() / "kernels" / name
        if not _is_intact(target):
            build(target)
        return ctypes.CDLL(str(target))
    except (OSError, RuntimeError) as error:  # There is no home folder, or the cache is read-only or forbids programs.
        cause = str(error).rstrip(".")
        fell_back("The cache of C++ kernels", f"{cause}, so each process builds them again")
        with tempfile.TemporaryDirectory() as scratch:
            target = Path(scratch, name)
            build(target)
            return ctypes.CDLL(str(target))


def _is_intact(path: Path) -> bool:
    """Return whether a library ends with its checksum. Loading one that was cut short would kill the process."""
    if not path.is_file():
        return False
    content = path.read_bytes()
    return hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]


def _build(program: str, flags: list[str], target: Path) -> None:
    """Compile the program, append its checksum, and move it to `target` at once, since several ranks may do so too."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        built = Path(scratch, target.name)
        _compile(program, flags, built)
        content = built.read_bytes()
        built.write_bytes(content + hashlib.sha256(content).digest())
        built.replace(target)


def _compile(program: str, flags: list[str], target: Path) -> None:
    compiler = os.environ.get("CXX") or "g++"
    command = [*shlex.split(compiler), *flags, "-I", str(_HERE), "-x", "c++", "-", "-o", str(target)]
    try:
        # The compiler gets a session of its own, so that Ctrl-C does not end it. Otherwise the run would go on without
        # the kernels, and would round differently.
        result = subprocess.run(
            command, input=program.encode(), capture_output=True, timeout=_BUILD_SECONDS, start_new_session=True
        )
    except FileNotFoundError:
        raise TreadleError(f"there is no {compiler}") from None
    if result.returncode == 0:
        return
    for line in result.stderr.decode(errors="replace").splitlines():
        if "error" in line:
            raise TreadleError(f"{compiler} cannot build it ({line})")
    raise TreadleError(f"{compiler} cannot build it")
