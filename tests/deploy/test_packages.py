"""What `cmake --install` and CPack make, the systemd unit, and the build's name."""

import os
import re
import shutil
import tarfile
from pathlib import Path

import pytest
from harness import BINARY, REPOSITORY, Server
from programs import DEPLOY, SMALL_SERVER, attempt, run

SHIPPED = {
    "bin/nibble",
    "lib/systemd/system/nibble.service",
    "lib/sysusers.d/nibble.conf",
    "share/doc/nibble/docs/deployment.md",
    "share/nibble/nibble.toml",
    "share/nibble/proto/nibble/v1/inference.proto",
}


def files_under(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    root = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BINARY.parent, "--prefix", "/usr", env={"DESTDIR": str(root)})
    return root / "usr"


@pytest.fixture(scope="module")
def packages():
    if not os.environ.get("NIBBLE_TEST_PACKAGES"):
        pytest.skip("the packages are made and tested by `./run test packages`")
    return Path(os.environ["NIBBLE_TEST_PACKAGES"])


def test_an_installation_stays_in_its_prefix(prefix):
    assert SHIPPED <= files_under(prefix)
    assert list(prefix.parent.iterdir()) == [prefix]


def test_the_installed_program_serves_with_the_shipped_settings(prefix, model_dir, monkeypatch):
    monkeypatch.chdir(prefix)
    program = (prefix / "bin/nibble", "serve", "--config", "share/nibble/nibble.toml")
    with Server(model_dir, program=program, env=SMALL_SERVER) as server:
        reply = server.post("/v1/completions", prompt="1, 2, 3,", max_tokens=2, temperature=0)
        assert reply["choices"][0]["text"] == " 4"
        assert "<html" in server.request("/").text


def test_systemd_accepts_the_unit(prefix, tmp_path):
    unit = tmp_path / "nibble.service"
    shipped = (DEPLOY / "systemd/nibble.service").read_text()
    unit.write_text(shipped.replace("ExecStart=nibble", f"ExecStart={prefix}/bin/nibble"))
    result = attempt("systemd-analyze", "verify", unit)
    assert result.returncode == 0, result.stderr
    assert "nibble" not in result.stderr  # An unknown key is only a warning.


def test_the_debian_package(packages, tmp_path):
    (package,) = packages.glob("nibble_*.deb")
    run("dpkg-deb", "--raw-extract", package, tmp_path / "root")
    assert SHIPPED <= files_under(tmp_path / "root/usr")
    assert files_under(tmp_path / "root/etc") == {"nibble/nibble.toml"}
    assert (tmp_path / "root/DEBIAN/conffiles").read_text() == "/etc/nibble/nibble.toml\n"
    assert {"postinst", "prerm", "postrm"} <= files_under(tmp_path / "root/DEBIAN")
    depends = run("dpkg-deb", "--field", package, "Depends")
    for name in ("ca-certificates", "libgrpc++", "libsqlite3-0", "systemd-sysusers"):
        assert name in depends
    assert not re.search("cuda|cublas|nvidia|-dev", depends)


def test_the_tarball_is_an_installation(packages, prefix):
    (tarball,) = packages.glob("nibble-*.tar.gz")
    with tarfile.open(tarball) as archive:
        names = {member.name.split("/", 1)[1] for member in archive if member.isfile()}
    assert names == files_under(prefix)


def git(folder, *arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    return run("git", "-C", folder, *identity, *arguments, env={"GIT_CONFIG_GLOBAL": "/dev/null"})


def write_version(sources, output, **env):
    values = {"SOURCE_DIR": sources, "OUTPUT": output, "VERSION": "1.2.3", "BACKENDS": "cpu"}
    options = [f"-D{name}={value}" for name, value in values.items()]
    run("cmake", *options, "-P", REPOSITORY / "cmake/WriteVersion.cmake", env=env)
    return re.search(r'return "nibble 1\.2\.3 \(cpu\)(.*)";', output.read_text()).group(1)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    # Under a hook of git's, these would point every command at the real repository.
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    folder = tmp_path / "checkout"
    (folder / "cmake").mkdir(parents=True)
    (folder / "cmake/archived_commit").write_text("$Format:%H$\n")
    shutil.copy(REPOSITORY / ".gitattributes", folder)
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "--message=Begin")
    return folder


def test_the_version_is_rewritten_only_when_it_changes(checkout, tmp_path):
    output = tmp_path / "version.cc"
    commit = git(checkout, "rev-parse", "HEAD")[:10]
    assert write_version(checkout, output) == f", commit {commit}"
    written = output.stat().st_mtime_ns
    write_version(checkout, output)
    assert output.stat().st_mtime_ns == written
    (checkout / ".gitattributes").write_text("")
    assert write_version(checkout, output) == f", commit {commit}-dirty"


def test_the_version_of_sources_without_git(checkout, tmp_path):
    output = tmp_path / "version.cc"
    git(checkout, "archive", "--prefix=archived/", f"--output={tmp_path}/sources.tar", "HEAD")
    run("tar", "--extract", "--file=sources.tar", cwd=tmp_path)
    commit = git(checkout, "rev-parse", "HEAD")[:10]
    assert write_version(tmp_path / "archived", output) == f", commit {commit}"

    copy = checkout / "copy"  # The repository around it is someone else's.
    shutil.copytree(checkout / "cmake", copy / "cmake")
    assert write_version(copy, output) == ""
    assert write_version(copy, output, NIBBLE_COMMIT="abc1234") == ", commit abc1234"
    assert write_version(copy, output, NIBBLE_COMMIT='"; oops') == ""
