"""The public face of the coordinator: nginx serves TLS, and passes on only Flower's fleet API."""

import os
import re
import shutil
import subprocess

from surlon.core.errors import UserError
from surlon.core.files import write_atomically
from surlon.protocol.messages import MAX_HTTP_BYTES
from surlon.service.monitoring import address
from surlon_server.folder import ServerFolder, ServerSettings

_OLDEST = "1.19.10"
"""It brought `keepalive_time`. The option `-e` came with 1.19.5."""

# Only numbers and IP addresses are filled in. Every path is relative to the state folder, whatever that is called.
_CONFIGURATION = """\
daemon off;
pid nginx.pid;
error_log stderr warn;
worker_shutdown_timeout 30s;
events {{ worker_connections 1024; }}
http {{
    access_log off;
    server_tokens off;
    client_body_temp_path nginx-temp;
    proxy_temp_path nginx-temp;
    fastcgi_temp_path nginx-temp;
    uwsgi_temp_path nginx-temp;
    scgi_temp_path nginx-temp;
    upstream superlink {{
        server 127.0.0.1:{link_port};
        keepalive 64;
        keepalive_requests 1000000;
    }}
    server {{
        listen {listen} ssl;
        ssl_certificate {identity};
        ssl_certificate_key {identity};
        ssl_protocols TLSv1.2 TLSv1.3;
        ssl_ciphers ECDHE+AESGCM:ECDHE+CHACHA20;
        keepalive_requests 1000000;
        keepalive_time 24h;
        client_header_timeout 15s;
        client_max_body_size {max_bytes};
        client_body_buffer_size 256k;
        default_type text/plain;
        location /v1/fleet/ {{
            limit_except POST {{ deny all; }}
            # With a path here, nginx passes on the normalised one that it matched, not the one that it was sent.
            proxy_pass http://superlink/v1/fleet/;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_request_buffering off;
            proxy_buffering off;
            proxy_buffer_size 256k;
            proxy_buffers 4 256k;
        }}
        location / {{ return 403 "Only the fleet API is served on this port.\\n"; }}
    }}
}}
"""


def nginx_program() -> str | None:
    # Debian installs it where only root's PATH looks.
    return shutil.which("nginx", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))


def configure_nginx(folder: ServerFolder, settings: ServerSettings, link_port: int) -> list[str]:
    """Write the configuration, and return the command that runs it in the state folder."""
    program = _usable_program()
    text = _CONFIGURATION.format(
        link_port=link_port,
        listen=address(str(settings.listen).partition("%")[0], settings.port),
        identity=folder.identity.name,
        max_bytes=MAX_HTTP_BYTES,
    )
    write_atomically(folder.state / "nginx.conf", text)
    return [program, "-p", "./", "-c", "nginx.conf", "-e", "stderr"]


def _usable_program() -> str:
    if (program := nginx_program()) is None:
        raise UserError("The coordinator needs nginx, and there is none here. On Debian: apt-get install nginx-light.")
    about = subprocess.run([program, "-V"], capture_output=True, encoding="utf-8", errors="replace").stderr
    if not (version := re.search(r"nginx version: \S+/(\d+\.\d+\.\d+)", about)):
        fault = f"does not tell its version: {about.strip()!r}"
    elif [*map(int, version[1].split("."))] < [*map(int, _OLDEST.split("."))]:
        fault = f"is {version[1]}"
    elif "--with-http_ssl_module" not in about:
        fault = "was built without TLS"
    else:
        return program
    raise UserError(
        f"The coordinator needs nginx {_OLDEST} or later, with http_ssl_module, and {program} {fault}. "
        "Install a current one, or use the container image."
    )
