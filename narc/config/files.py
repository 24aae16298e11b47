"""Checks the files that a configuration names, without calling anyone."""

import contextlib
import ssl
from pathlib import Path
from typing import TYPE_CHECKING

from narc.config.bundle import unpack
from narc.config.loading import load, read_secret
from narc.config.settings import Config
from narc.errors import NarcError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey


def load_checked(path: Path) -> Config:
    config = unpack(path) if path.suffix == ".json" else load(path)
    for number, target in enumerate(config.target, 1):
        try:
            if target.auth.token_file:
                read_secret(target.auth.token_file)
            if target.auth.private_key_file:
                read_private_key(target.auth.private_key_file)
            if target.ca_file:
                _check_certificates(target.ca_file)
        except NarcError as error:
            raise NarcError(f"{path}: target[{number}]: {error}") from None
    return config


def read_private_key(path: Path) -> "RSAPrivateKey":
    from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    with contextlib.suppress(ValueError, TypeError):
        key = load_pem_private_key(read_secret(path, one_word=False).encode(), password=None)
        if isinstance(key, RSAPrivateKey):
            return key
    raise NarcError(f"{path} is not an RSA private key in PEM form; download the App's key again")


def _check_certificates(path: Path) -> None:
    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        raise NarcError(f"cannot read PEM certificates from {path}: {error.strerror}") from None
