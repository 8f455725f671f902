"""Building and running the images with no container engine: buildah builds, and bubblewrap confines as Compose does."""

import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
OFFLINE = ("unshare", "--net")


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, encoding="utf-8", **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


@dataclass(frozen=True)
class Image:
    files: Path
    config: dict


class Store:
    """buildah's storage, in a folder of its own."""

    def __init__(self, folder):
        self._folder = folder
        self._command = ["buildah", "--storage-driver", "vfs", "--root", folder / "root", "--runroot", folder / "run"]

    def buildah(self, *arguments, under=()):
        return run(*under, *self._command, *arguments)

    def add_base(self, name, archive):
        container = self.buildah("from", "scratch")
        self.buildah("add", container, archive, "/")
        self.buildah("config", "--env", "PATH=/usr/sbin:/usr/bin", container)
        self.buildah("commit", "--rm", container, f"localhost/{name}")

    def build(self, target, name, *options, under=()):
        # Only Docker's format has a HEALTHCHECK.
        how = ["--isolation", "chroot", "--pull=never", "--format", "docker", "--file", ROOT / "deploy" / "Dockerfile"]
        self.buildah("build", *how, "--target", target, "--tag", name, *options, ROOT, under=under)

    def unpack_and_close(self, name, files):
        """Keep one image, with its files in `files`, and free the room of all the rest."""
        container = self.buildah("from", "--quiet", name, under=OFFLINE)
        config = json.loads(self.buildah("inspect", container))["Docker"]["config"]
        Path(self.buildah("mount", container)).rename(files)
        shutil.rmtree(self._folder)
        return Image(files, config)


class Network:
    """Nothing but loopback, which the containers share."""

    def __init__(self):
        command = [*OFFLINE, "sh", "-c", "ip link set lo up && echo up && exec cat"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"up\n"
        self.enter = ["nsenter", f"--net=/proc/{self._holder.pid}/ns/net"]

    def close(self):
        self._holder.communicate()


class Container:
    """The image's user, environment and commands. Only its volumes and /tmp are writable, and it has no privileges."""

    def __init__(self, image, network, volume, mounts):
        """`mounts` gives each folder of this machine that is to be read, under its path inside."""
        config, self.volume = image.config, volume
        (state,) = config["Volumes"]
        self._config, self._log, self._service = config, volume.with_suffix(".log"), None
        self._inside = [*network.enter, "bwrap", "--unshare-pid", "--unshare-ipc", "--die-with-parent", "--clearenv"]
        self._inside += ["--ro-bind", image.files, "/", "--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev"]
        self._inside += ["--perms", "1777", "--tmpfs", "/tmp", "--chdir", config["WorkingDir"]]
        for target, source in {state: volume, "/backups": volume.with_suffix(".backups")}.items():
            # As Docker fills a new volume, with the image's owner and mode.
            run("cp", "--archive", f"{image.files}{target}", source)
            self._inside += ["--bind", source, target]
        for target, source in mounts.items():
            (image.files / target.lstrip("/")).mkdir(parents=True, exist_ok=True)
            self._inside += ["--ro-bind", source, target]
        for variable in [*config["Env"], "OMP_NUM_THREADS=1"]:
            self._inside += ["--setenv", *variable.split("=", 1)]
        self._inside += ["--cap-add", "ALL", "setpriv", "--reuid", config["User"], "--regid", config["User"]]
        self._inside += ["--clear-groups", "--no-new-privs", "--inh-caps=-all", "--bounding-set=-all"]

    def execute(self, *command):
        return run(*self._inside, *command, timeout=900)

    def run(self, *arguments):
        return self.execute(*self._config["Entrypoint"], *arguments)

    def start(self):
        with self._log.open("ab") as log:
            command = [*self._inside, *self._config["Entrypoint"], *self._config["Cmd"]]
            self._service = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def log(self):
        return self._log.read_text(encoding="utf-8")

    def is_healthy(self):
        assert self._service is None or self._service.poll() is None, self.log()
        kind, *command = self._config["Healthcheck"]["Test"]
        done = subprocess.run([*self._inside, *command], capture_output=True, encoding="utf-8")
        assert kind == "CMD" and done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr
        return done.returncode == 0

    def close(self):
        if self._service:
            self._service.kill()
            self._service.wait()
            self._service = None
