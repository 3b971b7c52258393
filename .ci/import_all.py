"""Import every module of a source tree from the installed package, which must lack none of them."""

import importlib
import sys
from pathlib import Path

PACKAGES = {"persist": "persist", "service": "persist.service", "clients": "persist.clients"}

source = Path(sys.argv[1])
names = {
    ".".join((package, *path.relative_to(source / directory).with_suffix("").parts)).removesuffix(".__init__")
    for directory, package in PACKAGES.items()
    for path in (source / directory).rglob("*.py")
}
if not names:
    sys.exit(f"{source} holds no modules")
for name in sorted(names):
    origin = Path(importlib.import_module(name).__file__)
    if not origin.is_relative_to(sys.prefix):
        sys.exit(f"{name} came from {origin}, not from the installed package")
for path in (source / "persist").rglob("page.*"):
    if not (Path(sys.modules["persist"].__file__).parent / path.relative_to(source / "persist")).is_file():
        sys.exit(f"{path} is missing from the installed package")
print(f"imported {len(names)} modules from the installed package")
