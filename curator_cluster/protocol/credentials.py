"""Derives an attempt's TLS identity from one secret. All its processes show and require the same certificate."""

from __future__ import annotations

import datetime
import hmac
import secrets
import ssl
from pathlib import Path

from curator_cluster.errors import BadInput

SECRET_VARIABLE = "CURATOR_CLUSTER_SECRET"
SHORTEST_SECRET = 32
HOW_TO_MAKE = "python -c 'import secrets; print(secrets.token_hex(32))'"


def new_secret() -> str:
    return secrets.token_hex(32)


def checked(secret: str) -> str:
    if len(secret) < SHORTEST_SECRET:  # whoever connects sees the public key, and could guess a password
        raise BadInput(f"the job's secret has under {SHORTEST_SECRET} characters: make one with {HOW_TO_MAKE}.")
    return secret


def derive(secret: str, attempt: str) -> bytes:
    """Key and certificate as PEM. Nothing in them is random, so each node derives the same bytes."""
    from cryptography import x509  # late: most nodes are handed the result and need not pay for this
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key = Ed25519PrivateKey.from_private_bytes(hmac.digest(secret.encode(), attempt.encode(), "sha256"))
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "curator-cluster")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=1,
        not_valid_before=datetime.datetime(2000, 1, 1),  # wide dates make clock skew harmless
        not_valid_after=datetime.datetime(2200, 1, 1),
    ).sign(key, None)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private + certificate.public_bytes(pem)


def context(key_file: Path, *, server: bool) -> ssl.SSLContext:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    tls.minimum_version = ssl.TLSVersion.TLSv1_3
    tls.check_hostname = False
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_cert_chain(key_file)
    tls.load_verify_locations(key_file)
    return tls
