"""Takes the client's code and metadata from the checkout around it. A source distribution has its own copy of both."""

import runpy
import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement

HERE = Path(__file__).resolve().parent
PACKAGE = HERE.parent / "service/ckptforge"
IN_CHECKOUT = not (HERE / "PKG-INFO").exists()


class Metadata(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        if IN_CHECKOUT:
            whole = tomllib.loads((HERE.parent / "pyproject.toml").read_text())["project"]
            ranges = {Requirement(line).name: line for line in whole["dependencies"]}
            metadata["dependencies"] = [ranges[name] for name in self.config["libraries"]]
            metadata["requires-python"] = whole["requires-python"]
            metadata["version"] = runpy.run_path(str(PACKAGE / "version.py"))["__version__"]


class Code(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if IN_CHECKOUT:
            build_data["force_include"][str(PACKAGE)] = PACKAGE.name
