"""TLS settings, and why a server's certificate was refused."""

import ssl

import httpx2

from streams.core.errors import SettingsError
from streams.feed.secrets import Secrets
from streams.feed.source_settings import Tls

# OpenSSL's X509_V_ERR codes.
_UNKNOWN_ISSUER = {2, 18, 19, 20, 21}
_STRICT_CHECKS = range(78, 95)


def tls_context(tls: Tls, secrets: Secrets, *, with_certificate: bool) -> ssl.SSLContext:
    ca, cert, key = (
        name and secrets.folder / secrets.fill(name) for name in (tls.ca, tls.cert, tls.key)
    )
    setting = "`ca`"
    try:
        context = ssl.create_default_context(cafile=ca) if ca else httpx2.create_ssl_context()
        setting = "`cert` and `key`"
        if cert and with_certificate:
            context.load_cert_chain(cert, key, secrets.fill(tls.password or ""))
    except OSError as error:
        raise SettingsError(f"cannot load {setting} in `tls`: {secrets.describe(error)}") from None
    return context


def certificate_problem(error: BaseException | None, tls: Tls) -> str | None:
    """Return what is wrong with the server's certificate, if that is what caused `error`."""
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    if error is None:
        return None
    problem = f"the server's certificate is not trusted: {getattr(error, 'verify_message', error)}"
    code = getattr(error, "verify_code", None)
    if code in _STRICT_CHECKS:
        return (
            f"{problem}; from version 3.13, Python refuses certificates that break RFC 5280, so "
            "issue it again (an authority needs -addext keyUsage=critical,keyCertSign)"
        )
    if code in _UNKNOWN_ISSUER and tls.ca:
        return f"{problem}; `ca` does not hold its authority, or an intermediate is missing"
    if code in _UNKNOWN_ISSUER:
        return f"{problem}; for a private authority, set `ca` in `tls`"
    return problem
