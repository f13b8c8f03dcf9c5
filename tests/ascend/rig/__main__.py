"""Sets the rig up, then runs Python inside it: `python -m tests.ascend.rig -m pytest tests/ascend`.

torch_npu lives in a folder of its own, because without CANN its mere presence makes `import torch` fail.
"""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

TORCH = version("torch").partition("+")[0]
TORCH_NPU = f"torch_npu=={TORCH.rpartition('.')[0]}.*,<={TORCH}"  # not every patch release of torch has one
HOME = Path(__file__).parents[3] / ".rig" / f"torch-{TORCH}-{sys.implementation.cache_tag}"
CANN_LIBRARIES = "hccl ascendcl acl_op_compiler ge_runner graph acl_tdt_channel fmk_parser ascend_protobuf atb opapi"
MINDIESD = "mindiesd==3.1.0", "einops"  # in a folder of their own, which only their tests put on the path
# The few calls that must answer. The chip's name is read on every call, so that one process can be each chip.
ANSWERS = {
    "aclrtGetDeviceCount": "int aclrtGetDeviceCount(unsigned *count) { *count = 1; return 0; }",
    "aclrtGetDevice": "int aclrtGetDevice(int *device) { *device = 0; return 0; }",
    "aclrtGetSocName": 'char *getenv(const char *); char *aclrtGetSocName(void) { return getenv("RIG_SOC"); }',
    "aclrtSetDeviceSatMode": "int aclrtSetDeviceSatMode(int mode) { return 0; }",
}


def symbols(binaries, which):
    listing = subprocess.run(["nm", "-D", which, *binaries], capture_output=True, text=True, check=True).stdout
    rows = [line.split() for line in listing.splitlines()]
    return {row[-1] for row in rows if len(row) > 1 and row[-2] != "w"}


def missing_symbols(site):
    """What the wheel's binaries need and nothing provides. Versioned symbols are the system libraries'."""
    wheel = list(site.rglob("*.so"))
    torch_libraries = list((Path(find_spec("torch").origin).parent / "lib").glob("*.so*"))
    provided = {name.partition("@")[0] for name in symbols(wheel + torch_libraries, "--defined-only")}
    needed = symbols(wheel, "--undefined-only")
    return {name for name in needed - provided if "@" not in name and not name.startswith(("Py", "_Py"))}


def build_libraries(site, folder):
    folder.mkdir()
    blanks = [f"long {name}(void) {{ return 0; }}" for name in sorted(missing_symbols(site) - set(ANSWERS))]
    source = folder / "cann.c"
    source.write_text("\n".join([*blanks, *ANSWERS.values()]) + "\n")
    subprocess.run(["cc", "-shared", "-fPIC", "-w", source, "-o", folder / "libcann.so"], check=True)
    for name in CANN_LIBRARIES.split():
        (folder / f"lib{name}.so").symlink_to("libcann.so")


def build_plugins_library(extras):
    """What MindIE-SD's plugin needs besides. torch_npu must not find it, or it would call into it."""
    needed = symbols(list(extras.glob("mindiesd/plugin/*.so")), "--undefined-only")
    blanks = "".join(f"long {name}(void) {{ return 0; }}\n" for name in needed if name.startswith("acl"))
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libnnopbase.so", "-x", "c", "-", "-o", extras / "libnnopbase.so"]
    subprocess.run(command, input=blanks, text=True, check=True)


def set_up():
    stamp, recipe = HOME / "ready", Path(__file__).read_text() + sysconfig.get_platform()
    if stamp.exists() and stamp.read_text() == recipe:
        return
    shutil.rmtree(HOME, ignore_errors=True)
    for folder, packages in {"site": [TORCH_NPU], "extras": MINDIESD}.items():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", HOME / folder]
        subprocess.run([*install, *packages], check=True)
    build_plugins_library(HOME / "extras")
    build_libraries(HOME / "site", HOME / "lib")
    stamp.write_text(recipe)


def main():
    if platform.system() != "Linux":
        sys.exit("The Ascend rig needs Linux: torch_npu has no wheels for anything else.")
    set_up()
    environment = os.environ | {"RIG_SOC": os.environ.get("RIG_SOC", "Ascend910B3"), "RIG_EXTRAS": str(HOME / "extras")}
    for name, folder in (("PYTHONPATH", "site"), ("LD_LIBRARY_PATH", "lib")):
        environment[name] = os.pathsep.join(filter(None, [str(HOME / folder), os.environ.get(name)]))
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)


main()
