"""Signs requests with the senders' own SDKs, posts them to the listener of `peers.rs`, and checks each status.

Usage: senders.py generate-keys|send-tokens|send-webhooks URL KEY_DIRECTORY
"""

import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import google.auth.crypt
import google.auth.jwt
import jwt
import standardwebhooks.webhooks
import stripe
import svix.webhooks
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)
from slack_sdk.signature import SignatureVerifier

SECRET = "whsec_MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWYwMTIzNDU2Nzg5YWJjZGVm"
WRONG_SECRET = SECRET.replace("M", "N")
TEXT = "café & 1+1=2"
RSA_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"]
CURVE_ALGORITHMS = ["ES256", "ES384", "ES512", "EdDSA"]

COMMAND, BASE_URL, KEY_DIRECTORY = sys.argv[1], sys.argv[2], Path(sys.argv[3])

Headers = dict[str, str]
# Returns the headers for a secret, a timestamp and a body.
Signer = Callable[[str, int, str], Headers]


def post(
    path: str,
    headers: Headers,
    body: str,
    expected_status: int,
    expected_text: str = "",
) -> None:
    content_type = (
        "application/json"
        if body.startswith("{")
        else "application/x-www-form-urlencoded"
    )
    request = urllib.request.Request(
        BASE_URL + path, body.encode(), {"Content-Type": content_type, **headers}
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(30):
        try:
            response = opener.open(request, timeout=60)
        except urllib.error.HTTPError as error:
            response = error
        if response.status != 503:
            break
        time.sleep(int(response.headers["Retry-After"]))
    text = response.read().decode()
    assert response.status == expected_status and expected_text in text, (
        path,
        headers,
        response.status,
        text,
    )


def evaluate_javascript(script: str, *arguments: str) -> str:
    command = ["node", "--input-type=module", "--eval", script, *arguments]
    return subprocess.check_output(
        command, cwd=os.environ["SENDERS_NODE_DIRECTORY"], text=True
    ).strip()


def sign_github(delivery_id: str, secret: str, _: int, body: str) -> Headers:
    script = 'import { sign } from "@octokit/webhooks-methods"; console.log(await sign(...process.argv.slice(1)))'
    signature = evaluate_javascript(script, secret, body)
    return {
        "X-Hub-Signature-256": signature,
        "X-GitHub-Delivery": delivery_id,
        "X-GitHub-Event": "push",
    }


def sign_shopify(
    delivery_id: str, topic: str, secret: str, _: int, body: str
) -> Headers:
    script = """import { createSHA256HMAC } from "@shopify/shopify-api/runtime";
        console.log(await createSHA256HMAC(...process.argv.slice(1)))"""
    return {
        "X-Shopify-Hmac-Sha256": evaluate_javascript(script, secret, body),
        "X-Shopify-Webhook-Id": delivery_id,
        "X-Shopify-Event-Id": "event",
        "X-Shopify-Topic": topic,
    }


def sign_stripe(secret: str, timestamp: int, body: str) -> Headers:
    return {
        "Stripe-Signature": stripe.WebhookSignature.generate_signature_header(
            body, secret, timestamp
        )
    }


def sign_slack(secret: str, timestamp: int, body: str) -> Headers:
    signature = SignatureVerifier(secret).generate_signature(
        timestamp=str(timestamp), body=body
    )
    return {
        "X-Slack-Signature": str(signature),
        "X-Slack-Request-Timestamp": str(timestamp),
    }


def sign_standard(
    prefix: str, message_id: str, secret: str, timestamp: int, body: str
) -> Headers:
    """Signs as during a rotation: with another secret, and then with `secret`."""
    sdk = (
        svix.webhooks.Webhook if prefix == "svix" else standardwebhooks.webhooks.Webhook
    )
    signed_at = datetime.fromtimestamp(timestamp, UTC)
    signatures = " ".join(
        sdk(key).sign(message_id, signed_at, body) for key in (WRONG_SECRET, secret)
    )
    return {
        f"{prefix}-id": message_id,
        f"{prefix}-timestamp": str(timestamp),
        f"{prefix}-signature": signatures,
    }


def deliver(path: str, sign: Signer, body: str, retry_body: str | None = None) -> None:
    """Sends a delivery with a wrong secret, with a stale timestamp, correctly, as a replay, and as a retry."""
    now = int(time.time())
    post(path, sign(WRONG_SECRET, now, body), body, 401, "wrong")
    if path not in ("github", "shopify"):
        post(path, sign(SECRET, now - 400, body), body, 401, "tolerance")
    headers = sign(SECRET, now - 60, body)
    post(path, headers, body, 200)
    post(path, headers, body, 200)
    if retry_body:
        post(path, sign(SECRET, now, retry_body), retry_body, 200)


def format_json(**fields: object) -> str:
    return json.dumps({"text": TEXT, **fields}, ensure_ascii=False)


def send_webhooks() -> None:
    now, body = int(time.time()), format_json()
    deliver("github", partial(sign_github, "json"), body)
    deliver("github", partial(sign_github, "form"), urlencode({"payload": body}))

    deliver("shopify", partial(sign_shopify, "first", "orders/create"), body)
    post(
        "shopify", sign_shopify("second", "orders/create", SECRET, now, body), body, 200
    )
    post("shopify", sign_shopify("third", "orders/paid", SECRET, now, body), body, 200)

    first, retry = (
        format_json(id="evt_1", type="invoice.paid", pending_webhooks=count)
        for count in (2, 1)
    )
    deliver("stripe", sign_stripe, first, retry)

    body = format_json(type="url_verification", challenge="3eZbrw1a")
    post("slack", sign_slack(WRONG_SECRET, now, body), body, 401)
    post("slack", sign_slack(SECRET, now, body), body, 200, "3eZbrw1a")
    body = format_json(
        type="event_callback", event_id="Ev1", event={"type": "app_mention"}
    )
    deliver("slack", sign_slack, body, body)
    deliver(
        "slack", sign_slack, urlencode({"payload": format_json(type="block_actions")})
    )
    deliver("slack", sign_slack, urlencode({"command": "/deploy", "text": TEXT}))

    body = format_json(type="user.created")
    deliver("standard", partial(sign_standard, "webhook", "msg_1"), body, body)
    deliver("standard", partial(sign_standard, "svix", "msg_2"), body, body)


def generate_keys() -> None:
    """Writes `ALGORITHM.key`, `ALGORITHM.pem`, other forms of the RSA key, and `jwks.json`."""
    rsa_key = rsa.generate_private_key(65537, 2048)
    keys: dict[str, Any] = {name: rsa_key for name in RSA_ALGORITHMS} | {
        "ES256": ec.generate_private_key(ec.SECP256R1()),
        "ES384": ec.generate_private_key(ec.SECP384R1()),
        "ES512": ec.generate_private_key(ec.SECP521R1()),
        "EdDSA": ed25519.Ed25519PrivateKey.generate(),
    }
    files, jwks = {}, []
    for name, key in keys.items():
        files[f"{name}.key"] = key.private_bytes(
            Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()
        )
        files[f"{name}.pem"] = key.public_key().public_bytes(
            Encoding.PEM, PublicFormat.SubjectPublicKeyInfo
        )
        jwk = jwt.get_algorithm_by_name(name).to_jwk(key.public_key(), as_dict=True)
        jwks += [
            {**jwk, "kid": name, "alg": name},
            {**jwk, "kid": f"{name}-without-alg"},
        ]
    subject, now = x509.Name.from_rfc4514_string("CN=issuer.test"), datetime.now(UTC)
    certificate = x509.CertificateBuilder(
        subject, subject, rsa_key.public_key(), 1, now, now + timedelta(days=1)
    )
    files["certificate.pem"] = certificate.sign(rsa_key, hashes.SHA256()).public_bytes(
        Encoding.PEM
    )
    files["pkcs1.pem"] = rsa_key.public_key().public_bytes(
        Encoding.PEM, PublicFormat.PKCS1
    )
    short_key = rsa.generate_private_key(65537, 1024).public_key()
    files["short.pem"] = short_key.public_bytes(
        Encoding.PEM, PublicFormat.SubjectPublicKeyInfo
    )
    files["jwks.json"] = json.dumps({"keys": jwks}).encode()
    for name, content in files.items():
        (KEY_DIRECTORY / name).write_bytes(content)


def post_token(
    path: str, token: str, expected_status: int, expected_text: str = ""
) -> None:
    post(
        path, {"Authorization": f"Bearer {token}"}, "{}", expected_status, expected_text
    )


def create_token(algorithm: str, key_id: str = "unused", lifetime: int = 600) -> str:
    key = (
        SECRET
        if algorithm.startswith("HS")
        else (KEY_DIRECTORY / f"{algorithm}.key").read_text()
    )
    claims = {
        "sub": "alice",
        "iss": "https://issuer.test",
        "exp": int(time.time()) + lifetime,
    }
    return jwt.encode(claims, jwt.Key.load(key, algorithm), algorithm, {"kid": key_id})


def send_tokens() -> None:
    for algorithm in ["HS256", "HS384", "HS512", *RSA_ALGORITHMS, *CURVE_ALGORITHMS]:
        token, expired = create_token(algorithm), create_token(algorithm, lifetime=-1)
        post_token(algorithm, token, 200)
        post_token(algorithm, expired, 401, "expired")
        forged = token.rpartition(".")[0] + "." + expired.rpartition(".")[2]
        post_token(algorithm, forged, 401, "signature is wrong")
        if not algorithm.startswith("HS"):
            post_token("jwks", create_token(algorithm, algorithm), 200)
            post_token("jwks", create_token(algorithm, f"{algorithm}-without-alg"), 200)
    post_token("pkcs1", create_token("RS256"), 200)
    post_token("certificate", create_token("RS256"), 200)
    post_token("RS256", create_token("PS256"), 401, "the key is for RS256")
    post_token("jwks", create_token("PS256", "RS256"), 401, "the key is for RS256")
    post_token(
        "jwks", create_token("HS256", "RS256-without-alg"), 401, "algorithm is HS256"
    )
    post_token("jwks", create_token("RS256", "unknown"), 401, "no key")

    # google-auth's functions have no type annotations.
    signer_class: Any = google.auth.crypt.RSASigner
    encode: Any = google.auth.jwt.encode
    signer = signer_class.from_string(
        (KEY_DIRECTORY / "RS256.key").read_text(), "RS256"
    )
    for email, age, status in [
        ("push", 3000, 200),
        ("push", 4000, 401),
        ("other", 0, 403),
    ]:
        issued_at = int(time.time()) - age
        claims = {
            "aud": "https://service.test/push",
            "azp": "1137",
            "sub": "1137",
            "email": f"{email}@project.test",
            "email_verified": True,
            "iss": "https://accounts.google.com",
            "iat": issued_at,
            "exp": issued_at + 3600,
        }
        post_token("google", encode(signer, claims).decode(), status)


if __name__ == "__main__":
    {
        "generate-keys": generate_keys,
        "send-tokens": send_tokens,
        "send-webhooks": send_webhooks,
    }[COMMAND]()
