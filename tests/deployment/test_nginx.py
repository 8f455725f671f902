"""An nginx that cannot run the coordinator's configuration is named before anything starts."""

import pytest

from surlon.core.errors import UserError
from surlon_server import init_server
from surlon_server.folder import ServerFolder
from surlon_server.nginx import configure_nginx

TLS = "configure arguments: --with-http_ssl_module"


@pytest.fixture
def configure(tmp_path, monkeypatch):
    init_server(tmp_path / "fed", "127.0.0.1", 8443)
    folder, program = ServerFolder(tmp_path / "fed"), tmp_path / "nginx"
    monkeypatch.setenv("PATH", str(tmp_path))

    def with_nginx_that_says(text):
        program.write_text(f"#!/bin/sh\necho '{text}' >&2\n")
        program.chmod(0o700)
        return configure_nginx(folder, folder.settings(), 1)

    return with_nginx_that_says


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"nginx version: nginx/1.18.0 (Ubuntu)\n{TLS}", "is 1.18.0"),
        (f"nginx version: nginx/1.9.15\n{TLS}", "is 1.9.15"),
        (f"nginx version: nginx/1.19.9\n{TLS}", "is 1.19.9"),
        ("nginx version: nginx/1.22.1\nconfigure arguments:", "built without TLS"),
        ("error while loading shared libraries", "shared libraries"),
    ],
)
def test_an_unfit_nginx_is_refused(configure, text, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        configure(text)
    assert not list(tmp_path.rglob("nginx.conf"))


@pytest.mark.parametrize("version", ["nginx/1.19.10", "nginx/1.100.0", "openresty/1.21.4.1"])
def test_a_later_nginx_is_taken(configure, version, tmp_path):
    assert configure(f"nginx version: {version}\n{TLS}")[0] == str(tmp_path / "nginx")
