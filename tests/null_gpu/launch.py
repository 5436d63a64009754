"""Build the null GPU's driver, and run Python with it: `python tests/null_gpu/launch.py -m pytest ...`.

The environment must have a CUDA 13 build of torch, and the machine gcc and nm. `make test-null-gpu` calls this.
"""

import hashlib
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
SITE = Path(sysconfig.get_path("platlib"))
WORK = Path(sys.prefix) / "null-gpu"  # what is built here must never reach a real GPU, so it stays in the environment
CUDA = SITE / "nvidia" / "cu13"
TRITON_HEADERS = SITE / "triton" / "backends" / "nvidia" / "include"
MATMUL = re.compile("[Gg]emm|[Gg]emv|LtMatmul$")


def symbols(file, *flags):
    listing = subprocess.run(["nm", *flags, file], check=True, capture_output=True, text=True).stdout
    return {line.split()[-1].partition("@")[0] for line in listing.splitlines()}


def cuda_functions():
    """Return the names of all functions of CUDA's runtime and driver, and of those of cuBLAS that torch calls."""
    runtime = symbols(CUDA / "lib" / "libcudart.so.13", "--dynamic", "--defined-only")
    used = symbols(SITE / "torch" / "lib" / "libtorch_cuda.so", "--dynamic", "--undefined-only")
    driver = re.findall(r"CUDAAPI (cu\w+)", (TRITON_HEADERS / "cuda.h").read_text())
    names = {name for name in runtime if name.startswith("cuda")}
    names |= {name for name in used if name.startswith("cublas")}
    return names | set(driver) | {f"{name}_v2" for name in driver}


def empty_functions(names):
    """Return C code in which each of these functions only succeeds. A matmul also counts as a launch."""
    lines = ["extern long null_launches;"]
    for name in sorted(names):
        counting = "null_launches++; " if MATMUL.search(name) else ""
        lines.append(f"int {name}(void) {{ {counting}return 0; }}")
    return "\n".join(lines)


def build(library):
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as name:
        scratch = Path(name)
        written = scratch / "driver.o"
        generated = scratch / "generated.c"
        headers = ["-isystem", CUDA / "include", "-isystem", TRITON_HEADERS]
        subprocess.run(["gcc", "-O1", "-Wall", "-fPIC", *headers, "-c", HERE / "driver.c", "-o", written], check=True)
        generated.write_text(empty_functions(cuda_functions() - symbols(written, "--defined-only")))
        linking = ["-shared", f"-Wl,-soname,{library.name}", "-ldl", "-lpthread"]
        subprocess.run(["gcc", "-fPIC", written, generated, *linking, "-o", scratch / library.name], check=True)
        (scratch / "libcuda.so").symlink_to(library.name)
        (scratch / "libcuda.so").rename(library.with_name("libcuda.so"))
        (scratch / library.name).rename(library)  # last, so that a half-built library is never loaded


def main():
    if not (CUDA / "lib" / "libcudart.so.13").exists():
        sys.exit(f"{sys.prefix} has no CUDA 13 build of torch. Run `make test-null-gpu`, which installs one.")
    sources = (HERE / "driver.c", Path(__file__), SITE / "torch" / "version.py")
    version = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()[:12]
    library = WORK / version / "libcuda.so.1"
    if not library.exists():
        build(library)
    environment = {
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": str(library.parent),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "PYTHONPATH": os.pathsep.join(str(folder) for folder in (ROOT / "src", ROOT, ROOT / "tests")),
        "XDG_CACHE_HOME": str(WORK / "cache"),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a worker process would not have blind.py's patches to Triton
    }
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | environment)


if __name__ == "__main__":
    main()
