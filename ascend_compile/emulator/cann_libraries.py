"""Build the libraries that the vendor's wheels link against: runtime.c, and a failing stub for each other symbol.

Only the names of symbols and libraries are read from the wheels.
"""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

from ascend_compile.errors import AscendCompileError

_RUNTIME_SOURCES = [Path(__file__).with_name(name) for name in ("runtime.c", "memory.c", "runtime.h")]
_SYSTEM_LIBRARY = re.compile(r"lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s)\.so|ld-linux")
_SYSTEM_SYMBOL = re.compile(r"_?Py|dl(open|close|sym|error)$|pthread_|.*@")


def sources() -> str:
    return "".join(path.read_text(encoding="utf-8") for path in (Path(__file__), *_RUNTIME_SOURCES))


def build(wheels: Path, folder: Path) -> None:
    if missing := [tool for tool in ("cc", "nm", "readelf") if not shutil.which(tool)]:
        raise AscendCompileError(f"The emulator needs a C compiler and binutils, and {', '.join(missing)} is missing.")
    torch_spec = importlib.util.find_spec("torch")
    assert torch_spec is not None and torch_spec.origin is not None
    vendor = [*(wheels / "torch_npu").rglob("*.so"), *(wheels / "vllm_ascend").glob("*vllm_ascend*.so")]
    present = [*vendor, *Path(torch_spec.origin).with_name("lib").glob("*.so*")]
    library, runtime = folder / "libcann_emulator.so", [path for path in _RUNTIME_SOURCES if path.suffix == ".c"]
    _output("cc", "-shared", "-fPIC", *runtime, "-o", library)

    defined = set(
        re.findall(r" (\w+)(?:@.*)?$", _output("nm", "-D", "--defined-only", library, *present), re.MULTILINE)
    )
    wanted = set(re.findall(r" U (\S+)", _output("nm", "-D", "--undefined-only", *vendor)))
    stubs = [_stub(symbol) for symbol in sorted(wanted - defined) if not _SYSTEM_SYMBOL.match(symbol)]
    (stub_source := folder / "stubs.c").write_text("\n".join(["int emulator_lacks(const char*);", *stubs]))
    _output("cc", "-shared", "-fPIC", "-O1", "-w", *runtime, stub_source, "-o", library)

    needed = set(re.findall(r"NEEDED.*\[(.*)\]", _output("readelf", "-d", *vendor))) - {each.name for each in present}
    link = ["-Wl,--no-as-needed", f"-L{folder}", "-lcann_emulator", "-Wl,-rpath,$ORIGIN"]
    for name in needed:
        if not _SYSTEM_LIBRARY.match(name):
            _output("cc", "-shared", f"-Wl,-soname,{name}", *link, "-o", folder / name)


def _stub(symbol: str) -> str:
    if re.match(r"_ZT[VIS]", symbol):
        # C++ virtual tables and type information are data.
        return f"void* {symbol}[64];"
    if symbol.startswith("_Z") or re.search(r"Create(Tensor|DataB|Attr|Dataset)", symbol):
        return f"void* {symbol}(void) {{ return 0; }}"
    # vllm-ascend registers its device binaries as it loads, and complains if that fails.
    if symbol in ("aclrtBinaryLoadFromData", "aclrtBinaryUnLoad"):
        return f"int {symbol}(void) {{ return 0; }}"
    return f'int {symbol}(void) {{ return emulator_lacks("{symbol}"); }}'


def _output(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise AscendCompileError(f"Building the emulator failed in {command[0]}: {result.stderr.strip()}")
    return result.stdout
