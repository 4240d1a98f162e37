"""Install the example encoder of docs/contributing.md as a third-party package."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[1] / "docs" / "contributing.md").read_text(encoding="utf-8")
[EXAMPLE_SOURCE] = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def install_example_encoder(directory: Path) -> Path:
    """Write a package with the entry point `profile`, and return its import directory."""
    (metadata_directory := directory / "my_package-1.dist-info").mkdir(parents=True)
    (metadata_directory / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: my-package\nVersion: 1\n"
    )
    (metadata_directory / "entry_points.txt").write_text(
        "[lgmf.encoders]\nprofile = my_package:Profile\n"
    )
    (directory / "my_package.py").write_text(EXAMPLE_SOURCE)
    return directory
