"""Certificates as Python 3.13 checks them, on any Python, and a change of root that cuts no site off."""

import shutil
import ssl
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from surlon.core.errors import UserError
from surlon.service.tls import trusting
from surlon_server import certificates
from surlon_server.enrolment import OwnCertificate, add_root, init_server, renew
from surlon_server.folder import ServerFolder

HOST = "fl.example"
HANDSHAKE = """
import contextlib, ssl, sys
identity, ca, host, flags = sys.argv[1:]
server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context(cadata=ca)
client.verify_flags |= int(flags)
server.load_cert_chain(identity)
up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
ends = client.wrap_bio(down, up, server_hostname=host), server.wrap_bio(up, down, server_side=True)
for end in ends * 3:
    with contextlib.suppress(ssl.SSLWantReadError):
        end.do_handshake()
assert ends[0].getpeercert()
"""


@pytest.fixture(params=["its flags", "itself"])
def refusal_by_3_13(request):
    """What a client with nothing of surlon's says to a certificate. Empty if it accepts it."""
    python, flags = sys.executable, ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    if request.param == "itself":
        python, flags = shutil.which("python3.13"), 0
        if not python or subprocess.run([python, "-V"], capture_output=True).returncode:
            pytest.skip("Python 3.13 is not installed")

    def refusal(identity, ca, host=HOST):
        command = [python, "-I", "-c", HANDSHAKE, identity, ca, host, str(int(flags))]
        return subprocess.run(command, capture_output=True, encoding="utf-8").stderr

    return refusal


def certify(name, issuer=None, *, is_authority=True, without=None):
    """A certificate and its key, made as an institution might."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    issuer_name, issuer_key = (issuer[0].subject, issuer[1]) if issuer else (subject, key)
    signs = [not is_authority, False, False, False, False, is_authority, is_authority, False, False]
    extensions = {
        "constraints": (x509.BasicConstraints(is_authority, None), True),
        "usage": (x509.KeyUsage(*signs), True),
        "own identifier": (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
        "issuer's identifier": (x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), False),
        "name": (x509.SubjectAlternativeName([x509.DNSName(HOST)]), False),
    }
    day = timedelta(days=1)
    builder = x509.CertificateBuilder(
        issuer_name, subject, key.public_key(), x509.random_serial_number(), now - day, now + 90 * day
    )
    for extension in (value for label, value in extensions.items() if label != without):
        builder = builder.add_extension(*extension)
    return builder.sign(issuer_key, SHA256()), key


def institution(folder, *, root_without=None, leaf_without=None, trusted="root"):
    root = certify("Root", without=root_without)
    issuing = certify("Issuing", root)
    leaf, key = certify(HOST, issuing, is_authority=False, without=leaf_without)
    folder.mkdir()
    own = OwnCertificate(folder / "chain.pem", folder / "key.pem", folder / "root.pem")
    own.certificate.write_bytes(leaf.public_bytes(Encoding.PEM) + issuing[0].public_bytes(Encoding.PEM))
    own.key.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    own.ca.write_bytes({"root": root, "issuing": issuing}[trusted][0].public_bytes(Encoding.PEM))
    return own


@pytest.mark.parametrize("host", [HOST, "127.0.0.1", "::1"])
def test_our_own_certificate_passes(tmp_path, refusal_by_3_13, host):
    ca = init_server(tmp_path, host, 8443).ca
    assert not refusal_by_3_13(ServerFolder(tmp_path).identity, ca, host)
    assert "mismatch" in refusal_by_3_13(ServerFolder(tmp_path).identity, ca, "other.example")


@pytest.mark.parametrize("trusted", ["root", "issuing"])
def test_a_sound_institution_s_certificate_passes_on_any_python(tmp_path, refusal_by_3_13, trusted):
    ca = init_server(tmp_path / "server", HOST, 443, own=institution(tmp_path / "it", trusted=trusted)).ca
    assert not refusal_by_3_13(ServerFolder(tmp_path / "server").identity, ca)
    assert trusting(ca).verify_flags & ssl.VERIFY_X509_PARTIAL_CHAIN


@pytest.mark.parametrize("flaw", [{"leaf_without": "issuer's identifier"}, {"root_without": "usage"}])
def test_what_3_13_would_refuse_is_refused_before_any_site_meets_it(tmp_path, refusal_by_3_13, flaw):
    own = institution(tmp_path / "it", **flaw)
    identity, ca = own.read()
    (tmp_path / "identity.pem").write_text(identity)
    assert "CERTIFICATE_VERIFY_FAILED" in refusal_by_3_13(tmp_path / "identity.pem", ca)
    with pytest.raises(UserError, match=r"chain\.pem: sites on Python 3\.13 or later would refuse it"):
        init_server(tmp_path / "server", HOST, 443, own=own)
    before = init_server(tmp_path / "server", HOST, 443)
    with pytest.raises(UserError, match=r"Python 3\.13"):
        renew(tmp_path / "server", own)
    assert ServerFolder(tmp_path / "server").federation() == before


def test_sites_stay_connected_through_new_authorities_whichever_they_last_joined_with(tmp_path, refusal_by_3_13):
    server, pinned = ServerFolder(tmp_path), [init_server(tmp_path, HOST, 8443).ca]
    first_authority = server.authority.read_text()
    for authority in (True, False, True):
        assert not renew(tmp_path, authority=authority)[1]
        pinned.append(server.federation().ca)
        assert [refusal_by_3_13(server.identity, ca) for ca in pinned] == [""] * len(pinned)
    assert len(set(pinned)) == 3
    assert not certificates.is_accepted(certificates.issue(first_authority, HOST), pinned[-1], HOST)


def test_an_authority_whose_root_names_no_issuer_s_key_as_in_0_1_0_is_renewed_too(tmp_path, refusal_by_3_13):
    root, key = certify("surlon federation authority", without="issuer's identifier")
    ca, secret = root.public_bytes(Encoding.PEM), key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    for authority in (earlier := (ca + secret).decode(), certificates.new_authority(earlier)):
        (tmp_path / "identity.pem").write_text(certificates.issue(authority, HOST))
        assert not refusal_by_3_13(tmp_path / "identity.pem", ca.decode())


def test_an_institution_s_next_root_is_announced_first_and_the_old_one_then_dropped(tmp_path):
    old, new, server = institution(tmp_path / "old"), institution(tmp_path / "new"), ServerFolder(tmp_path / "server")
    init_server(server.path, HOST, 443, own=old)
    announced = add_root(server.path, new.ca)
    assert add_root(server.path, new.ca) == announced
    assert certificates.is_accepted(server.identity.read_text(), announced.ca, HOST)
    assert not renew(server.path, new)[1]
    assert server.federation().ca == new.ca.read_text()
    with pytest.raises(UserError, match=r"key\.pem.*no PEM certificate"):
        add_root(server.path, new.key)
