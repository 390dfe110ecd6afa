"""API keys, TLS, and the rejection of unauthenticated public listeners."""

import socket
import ssl
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import skerry
from http_client import HttpClient
from launch import Server
from skerry.serving.access import AccessPolicy, format_address
from skerry.serving.config import ServerConfig
from support import STORED_MODEL, run_cli


def issue_certificate(directory, name, issuer=None):
    """Write name.pem and name.key: a CA certificate, or a certificate for localhost from `issuer`."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    issuer_name, issuer_key = issuer or (subject, key)
    builder = x509.CertificateBuilder(
        issuer_name, subject, key.public_key(), x509.random_serial_number(), now - timedelta(1), now + timedelta(1)
    )
    builder = builder.add_extension(x509.BasicConstraints(issuer is None, None), True)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False)
    pem = serialization.Encoding.PEM
    (directory / f"{name}.pem").write_bytes(builder.sign(issuer_key, hashes.SHA256()).public_bytes(pem))
    private_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (directory / f"{name}.key").write_bytes(private_pem)
    return subject, key


@pytest.fixture(autouse=True)
def certificates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ca = issue_certificate(tmp_path, "ca")
    issue_certificate(tmp_path, "server", ca)
    issue_certificate(tmp_path, "client", ca)
    issue_certificate(tmp_path, "untrusted", issue_certificate(tmp_path, "other-ca"))


def fetch_https_health(server, identity=None):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.load_verify_locations("ca.pem")
    if identity:
        tls.load_cert_chain(f"{identity}.pem", f"{identity}.key")
    with HttpClient(server.url.replace("127.0.0.1", "localhost"), tls=tls) as http:
        return http.call("/health").status


def test_api_key_is_required_except_for_health(tiny_directory, tmp_path):
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    with Server("--model", tiny_directory, "--api-key-file", "key", "--http-port", 0) as server:
        assert skerry.connect(server.address, "s3cret").predict("Hi").candidates
        for key, message in [(None, "needed"), ("s3cre", "wrong"), ("s3crett", "wrong")]:
            with pytest.raises(skerry.Unauthenticated, match=message):
                skerry.connect(server.address, key).info()
        with grpc.insecure_channel(server.address) as channel:
            assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                ProtoReflectionDescriptorDatabase(channel).get_services()
        arguments = ("predict", "Hi", "--server", server.address)
        assert run_cli(*arguments, "--api-key-file", "key").returncode == 0
        assert run_cli(*arguments, env={"SKERRY_API_KEY": "s3cret"}).returncode == 0
        assert "API key is needed" in run_cli(*arguments).stderr

        for key in (None, "s3cre"):
            with HttpClient(server.url, key) as http:
                responses = [
                    http.call("/v1/predict", {"text": "Hi"}),
                    http.call("/v1/info"),
                    http.call("/openapi.json"),
                ]
                assert {(response.status, response.headers["WWW-Authenticate"]) for response in responses} == {
                    (401, "Bearer")
                }
                assert http.call("/health").status == 200
        with HttpClient(server.url, "s3cret") as http:
            assert http.call("/v1/predict", {"text": "Hi"}, {"Host": "skerry.example"}).status == 200
            assert http.call("/v1/predict", {"text": "Hi"}, {"Origin": "https://shop.example"}).status == 403


def test_tls(tiny_directory):
    flags = ("--tls-cert", "server.pem", "--tls-key", "server.key", "--http-port", 0)
    with Server("--model", tiny_directory, *flags) as server:
        assert (server.url.startswith("https://"), fetch_https_health(server)) == (True, 200)
        with HttpClient(server.url) as plain, pytest.raises(ConnectionError):
            plain.call("/health")
        address = server.address.replace("127.0.0.1", "localhost")
        assert skerry.connect(address, tls_ca="ca.pem").predict("Hi").candidates
        for options in ({}, {"tls": True}, {"tls_ca": "other-ca.pem"}):
            with pytest.raises(skerry.Unavailable, match="TLS"):
                skerry.connect(address, **options).info()


def test_incomplete_and_failed_tls_handshakes_block_no_client_and_are_not_logged():
    flags = ("--tls-cert", "server.pem", "--tls-key", "server.key", "--http-port", 0, "--max-connections", 12)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.load_verify_locations("ca.pem")
    tls.set_alpn_protocols(["h2", "http/1.1"])
    with Server("--model", STORED_MODEL, *flags) as server, ExitStack() as stack:
        for address in (server.url, server.address):
            for data in [b"", b"\x16\x03\x01", b"GET / HTTP/1.1\r\n\r\n", None] * 20:
                client = stack.enter_context(socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))))
                if data is None:  # After this request, the server waits for a close_notify that never comes.
                    tls_client = stack.enter_context(tls.wrap_socket(client, server_hostname="localhost"))
                    tls_client.sendall(b"GET /health HTTP/1.0\r\nHost: localhost\r\n\r\n")
                else:
                    client.sendall(data)
        assert fetch_https_health(server) == 200
        with skerry.connect(server.address.replace("127.0.0.1", "localhost"), tls_ca="ca.pem") as remote:
            assert remote.predict("the fox").candidates
    assert [line for line in server.log if not line.startswith('{"time"')] == []


def test_mutual_tls(tiny_directory):
    flags = ("--tls-cert", "server.pem", "--tls-key", "server.key", "--tls-client-ca", "ca.pem", "--http-port", 0)
    with Server("--model", tiny_directory, *flags) as server:
        assert fetch_https_health(server, "client") == 200
        for identity in (None, "untrusted"):
            with pytest.raises((ssl.SSLError, ConnectionError)):
                fetch_https_health(server, identity)
        address = server.address.replace("127.0.0.1", "localhost")
        for options in ({}, {"tls_cert": "untrusted.pem", "tls_key": "untrusted.key"}):
            with pytest.raises(skerry.Unavailable, match="TLS"):
                skerry.connect(address, tls_ca="ca.pem", **options).info()
        identity = ("--tls-ca", "ca.pem", "--tls-cert", "client.pem", "--tls-key", "client.key")
        assert run_cli("explain", "Hi there", "--server", address, *identity).returncode == 0


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        (["--host", "0.0.0.0"], {}, "beyond loopback"),
        (["--host", "::"], {}, "beyond loopback"),
        (["--host", "0.0.0.0", "--tls-cert", "server.pem", "--tls-key", "server.key"], {}, "beyond loopback"),
        (["--host", "0.0.0.0"], {"SKERRY_ALLOW_ANONYMOUS": "false"}, "beyond loopback"),
        ([], {"SKERRY_API_KEY": ""}, "not empty"),
        (["--api-key-file", "absent"], {}, "cannot read"),
        (["--tls-client-ca", "ca.pem"], {}, "needs both"),
        (["--tls-cert", "server.pem", "--tls-key", "client.key"], {}, "tls_key does not match tls_cert"),
    ],
)
def test_unsafe_or_invalid_config_fails_at_startup(flags, env, message):
    server = Server(*flags, env=env)
    assert server.wait_for_exit() != 0
    assert message in server.log[-1]


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"allow_anonymous": True}, None),
        ({}, "s3cret"),
        (dict.fromkeys(["tls_cert", "tls_key", "tls_client_ca"], "a"), None),
    ],
)
def test_api_key_mutual_tls_or_allow_anonymous_permits_any_host(settings, key):
    access = AccessPolicy(ServerConfig(host="0.0.0.0", **settings), key)
    assert (format_address(access.ip, 7), access.is_local_only) == ("0.0.0.0:7", False)
