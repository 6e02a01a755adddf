"""Runs a Dockerfile's steps without Docker, each stage in a chroot. It needs root, and minutes.

    debootstrap --variant=minbase bookworm /tmp/build && cp -a /tmp/build /tmp/image
    python3 tests/deploy/build_image.py deploy/Dockerfile . /tmp/build /tmp/image

The roots stand for the base images. At the end it prints the command that starts the image.
"""

import argparse
import json
import os
import shlex
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

# The mounts last only as long as the command, in a namespace of its own.
ENTER = 'mount -t proc proc "$0/proc" && mount --rbind /dev "$0/dev" && {}exec chroot "$@"'
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass
class Stage:
    root: Path
    env: dict[str, str] = field(default_factory=lambda: {"PATH": PATH})
    folder: str = "/"
    user: str = "0:0"
    command: list[str] = field(default_factory=list)

    def inside(self, path: str) -> Path:
        return self.root / Path(self.folder, path).relative_to("/")

    def enter(self, words: list[str], mount: str = "") -> list[str]:
        variables = [f"{name}={value}" for name, value in self.env.items()]
        chroot = [f"--userspec={self.user}", str(self.root), "env", "-i", "-C", self.folder]
        shell = ["sh", "-c", ENTER.format(mount), str(self.root)]
        return ["unshare", "--mount", *shell, *chroot, *variables, *words]


def instructions(dockerfile: Path) -> Iterator[tuple[str, str]]:
    for line in dockerfile.read_text().replace("\\\n", " ").splitlines():
        if line and not line.startswith("#"):
            word, rest = line.split(maxsplit=1)
            yield word, rest


def run_step(text: str, stage: Stage, stages: dict[str, Stage]) -> None:
    mount = ""
    if text.startswith("--mount="):
        option, text = text.split(maxsplit=1)
        fields = dict(pair.split("=") for pair in option.removeprefix("--mount=").split(","))
        source = stages[fields["from"]].inside(fields["source"])
        target = stage.inside(fields["target"])
        target.mkdir(exist_ok=True)
        mount = shlex.join(["mount", "--bind", "--read-only", str(source), str(target)]) + " && "
    subprocess.run(stage.enter(["sh", "-c", text], mount), check=True)


def copy_step(text: str, stage: Stage, context: Path) -> None:
    source, target = text.split()
    ignored = [f"--exclude=./{line}" for line in (context / ".dockerignore").read_text().split()]
    pack = ["tar", "--create", "--no-wildcards-match-slash", *ignored, source]
    archive = subprocess.check_output(pack, cwd=context)
    subprocess.run(["tar", "--extract"], cwd=stage.inside(target), input=archive, check=True)


def build(dockerfile: Path, context: Path, roots: list[Path]) -> Stage:
    stages: dict[str, Stage] = {}
    for word, text in instructions(dockerfile):
        print(word, text, flush=True)
        match word:
            case "FROM":
                stage = stages[text.split()[-1]] = Stage(roots[len(stages)].resolve())
            case "WORKDIR":
                stage.folder = text
                stage.inside(".").mkdir(parents=True, exist_ok=True)
            case "ARG":
                name, _, default = text.partition("=")
                stage.env[name] = os.environ.get(name, default)
            case "ENV":
                stage.env |= dict(pair.split("=", 1) for pair in shlex.split(text))
            case "USER":
                stage.user = text
            case "COPY":
                copy_step(text, stage, context)
            case "RUN":
                run_step(text, stage, stages)
            case "ENTRYPOINT" | "CMD":
                stage.command += json.loads(text)
            case _ if word not in ("EXPOSE", "HEALTHCHECK"):
                raise SystemExit(f"{word} is not supported")
    return stage


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("dockerfile", type=Path)
    parser.add_argument("context", type=Path)
    parser.add_argument("roots", type=Path, nargs="+")
    image = build(**vars(parser.parse_args()))
    # A chroot has no network of its own to hide in.
    print(shlex.join(image.enter(["NIBBLE_HOST=127.0.0.1", *image.command])))
