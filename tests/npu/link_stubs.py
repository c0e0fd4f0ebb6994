"""Build stand-ins for the CANN libraries that torch_npu links against, so that it imports on any machine.

Only the names of symbols are read from the wheel. Every call fails, except those that find one device.
Usage: link_stubs.py TORCH_NPU_FOLDER OUTPUT_FOLDER
"""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

ONE_DEVICE = {
    "aclrtGetDevice": "int aclrtGetDevice(int* device) { *device = 0; return 0; }",
    "aclrtGetDeviceCount": "int aclrtGetDeviceCount(unsigned* count) { *count = 1; return 0; }",
    "aclrtSetDevice": "int aclrtSetDevice(int device) { return 0; }",
    "aclrtGetCurrentContext": "int aclrtGetCurrentContext(void** context) { *context = context; return 0; }",
    "aclrtGetSocName": 'const char* aclrtGetSocName(void) { return "Ascend910B3"; }',
}
FAILURE = 100000
SYSTEM_LIBRARY = re.compile(r"lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s)\.so|ld-linux")
SYSTEM_SYMBOL = re.compile(r"_?Py|dl(open|close|sym|error)$|pthread_|.*@")


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def definition(symbol):
    if symbol in ONE_DEVICE:
        return ONE_DEVICE[symbol]
    if re.match(r"_ZT[VIS]", symbol):
        return f"void* {symbol}[64];"
    returns_pointer = symbol.startswith("_Z") or re.search(r"ErrMsg|Create(Tensor|DataB|Attr|Dataset)", symbol)
    return f"long {symbol}(void) {{ return {0 if returns_pointer else FAILURE}; }}"


def build(torch_npu, folder):
    vendor = sorted(torch_npu.rglob("*.so"))
    present = [*vendor, *Path(importlib.util.find_spec("torch").origin).with_name("lib").glob("*.so*")]
    defined = set(re.findall(r" (\w+)(?:@.*)?$", output_of("nm", "-D", "--defined-only", *present), re.MULTILINE))
    wanted = set(re.findall(r" U (\S+)", output_of("nm", "-D", "--undefined-only", *vendor)))
    libraries = set(re.findall(r"NEEDED.*\[(.*)\]", output_of("readelf", "-d", *vendor))) - {
        each.name for each in present
    }

    folder.mkdir(parents=True, exist_ok=True)
    source = folder / "stubs.c"
    source.write_text("\n".join(definition(each) for each in sorted(wanted - defined) if not SYSTEM_SYMBOL.match(each)))
    output_of("cc", "-shared", "-fPIC", "-w", source, "-o", folder / "libcann_stubs.so")
    for name in libraries:
        if not SYSTEM_LIBRARY.match(name):
            link = ["-Wl,--no-as-needed", f"-L{folder}", "-lcann_stubs", "-Wl,-rpath,$ORIGIN"]
            output_of("cc", "-shared", f"-Wl,-soname,{name}", *link, "-o", folder / name)


if __name__ == "__main__":
    build(*map(Path, sys.argv[1:]))
