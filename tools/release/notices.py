"""Prints the licences of what is in the `soliton` binary for a target. Run it in the workspace's root."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

NOTICE = re.compile(r"(licen[cs]e|unlicense|copying|copyright|notice)(?!.*\.rs$)", re.IGNORECASE)


def cargo(arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments.split(), "--locked"], text=True)


def main(target: str) -> None:
    tree = cargo(f"tree --package soliton-llm --target {target} --edges normal,no-proc-macro --prefix none")
    linked = {" ".join(line.split()[:2]) for line in tree.splitlines()}
    packages = json.loads(cargo(f"metadata --format-version 1 --filter-platform {target}"))["packages"]

    print("Soliton includes Rust's standard library (MIT OR Apache-2.0) and these crates. Their notices follow.\n")
    users: dict[str, list[str]] = defaultdict(list)
    for package in packages:
        name = f"{package['name']} v{package['version']}"
        if name not in linked or package["source"] is None:
            continue
        folder = Path(package["manifest_path"]).parent
        files = sorted(path for path in folder.rglob("*") if path.is_file() and NOTICE.match(path.name))
        if not files and not package["license"]:
            sys.exit(f"{name} states no licence, so it cannot be shipped")
        credit = ", ".join(package["authors"]) or package["repository"]
        print(f"{name}: {package['license'] or 'see below'}" + ("" if files else f" (it has no notice; by {credit})"))
        for path in files:
            users[path.read_text(encoding="utf-8", errors="replace").strip()].append(
                f"{name}, {path.relative_to(folder)}"
            )

    for text, names in users.items():
        print("", "=" * 80, *names, "-" * 80, text, sep="\n")
    print("", Path("crates/server/src/page/vendor/LICENSES.txt").read_text(encoding="utf-8"), sep="\n", end="")


if __name__ == "__main__":
    main(sys.argv[1])
