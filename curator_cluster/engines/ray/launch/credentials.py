"""Derives Ray's token and certificates from the attempt's key, which every node has.

Ray cannot use that key itself: gRPC compares a certificate's names with the address that it has dialled.
So each node derives the same authority, and signs a certificate for its own address.
"""

from __future__ import annotations

import datetime
import hmac
import ipaddress
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from curator_cluster import files

PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class Credentials:
    """The files in a node's private scratch."""

    token: Path
    authority: Path
    certificate: Path
    key: Path


def write(key_file: Path, address: str, folder: Path) -> Credentials:
    secret = key_file.read_bytes()
    number = int.from_bytes(hmac.digest(secret, b"ray authority", "sha256")[:31], "big")  # below the curve's order
    authority_key, own_key = ec.derive_private_key(number, ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    addresses = (x509.IPAddress(ipaddress.ip_address(one)) for one in dict.fromkeys([address, "127.0.0.1", "::1"]))
    names = x509.SubjectAlternativeName([*addresses, x509.DNSName("localhost")])

    written = Credentials(*(folder / name for name in ("token", "authority.pem", "certificate.pem", "key.pem")))
    contents = {
        written.token: hmac.digest(secret, b"ray token", "sha256").hex().encode(),
        written.authority: _signed("authority", authority_key, authority_key, x509.BasicConstraints(True, 0)),
        written.certificate: _signed("node", own_key, authority_key, names),
        written.key: own_key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    }
    for path, content in contents.items():
        files.publish(path, content, mode=0o600)
    return written


def _signed(
    subject: str, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType
) -> bytes:
    def named(role: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"curator-cluster {role}")])

    builder = x509.CertificateBuilder(
        issuer_name=named("authority"),
        subject_name=named(subject),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.datetime(2000, 1, 1),  # wide dates make clock skew harmless
        not_valid_after=datetime.datetime(2200, 1, 1),
    )
    return builder.add_extension(extension, critical=False).sign(signer, hashes.SHA256()).public_bytes(PEM)
