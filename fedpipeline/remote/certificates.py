"""A federation's certificate authority, on NVFLARE's provisioning tools, and what can be wrong with a certificate."""

import uuid
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from nvflare.lighter.utils import Identity, generate_cert, generate_keys, load_crt, serialize_cert, serialize_pri_key

from fedpipeline.errors import InputError
from fedpipeline.storage import write_private

ROOT = "rootCA.pem"
ROOT_DAYS, DAYS = 3650, 360
RENEWAL = timedelta(days=60)  # a certificate with less time left is replaced
CLOCK_SKEW = timedelta(days=1)


@dataclass(frozen=True)
class Credentials:
    """The files with which a party proves to be `identity`. `role` is "server" or "client"."""

    folder: Path
    role: str
    identity: str

    @property
    def root(self) -> Path:
        return self.folder / ROOT

    @property
    def certificate(self) -> Path:
        return self.folder / f"{self.role}.crt"

    @property
    def key(self) -> Path:
        return self.folder / f"{self.role}.key"

    def fault(self, *, margin: timedelta = timedelta()) -> str | None:
        """Why the other side would refuse these, now or within `margin`."""
        try:
            certificate, root = load_crt(self.certificate), load_crt(self.root)
            key = load_pem_private_key(self.key.read_bytes(), None)
        except (OSError, ValueError, TypeError) as error:
            return f"a certificate or key in {self.folder} cannot be read ({error})"
        try:
            certificate.verify_directly_issued_by(root)
        except ValueError, InvalidSignature:
            return f"{self.certificate} was issued by another federation than {self.root}"
        if key.public_key() != certificate.public_key():
            return f"{self.key} does not belong to {self.certificate}"
        if certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)[0].value != self.identity:
            return f"{self.certificate} was issued to another party"
        if (now := datetime.now(UTC)) + margin > certificate.not_valid_after_utc:
            return f"{self.certificate} expired on {certificate.not_valid_after_utc:%Y-%m-%d}"
        if now < certificate.not_valid_before_utc:
            return f"{self.certificate} is valid only from {certificate.not_valid_before_utc:%Y-%m-%d}: check the clock"
        return None

    def require_valid(self) -> None:
        if fault := self.fault():
            raise InputError(f"The kit is refused: {fault}. Get a new one from whoever ran `fedpipeline provision`.")


class Authority:
    """Signs the parties' certificates. Its key stays in `folder`, which goes to no party."""

    def __init__(self, folder: Path) -> None:
        if not (folder / ROOT).exists():
            name, (key, public) = Identity(f"fedpipeline-{uuid.uuid4().hex[:12]}"), generate_keys()
            start = datetime.now(UTC) - CLOCK_SKEW
            root = generate_cert(name, name, key, public, ROOT_DAYS, ca=True, not_valid_before=start)
            write_private(folder / "root.key", serialize_pri_key(key))
            write_private(folder / ROOT, serialize_cert(root))
        self.root, self.key = load_crt(folder / ROOT), load_pem_private_key((folder / "root.key").read_bytes(), None)

    def equip(self, party: Credentials, *, host: str | None = None, days: int = DAYS) -> None:
        """Give a party its files. Ones that still serve are kept, so that kits that were handed out stay current."""
        write_private(party.root, serialize_cert(self.root))
        if days == DAYS and not party.fault(margin=RENEWAL) and (host is None or host in _hosts(party)):
            return
        (key, public), serves = generate_keys(), party.role == "server"
        # With the purpose fixed, no site can pose as the server.
        purpose = x509.ExtendedKeyUsage(
            [ExtendedKeyUsageOID.SERVER_AUTH if serves else ExtendedKeyUsageOID.CLIENT_AUTH]
        )
        certificate = generate_cert(
            Identity(party.identity),
            Identity(self.root.subject.get_attributes_for_oid(NameOID.COMMON_NAME)[0].value),
            self.key,
            public,
            days,
            server_default_host=host,
            not_valid_before=datetime.now(UTC) - CLOCK_SKEW,
            extra_extensions=[(purpose, False)],
        )
        write_private(party.key, serialize_pri_key(key))
        write_private(party.certificate, serialize_cert(certificate))


def _hosts(party: Credentials) -> list[str]:
    names = load_crt(party.certificate).extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return [str(name.value) for name in names]
