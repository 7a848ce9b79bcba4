"""The live page: one document that loads nothing else, and may talk only to its own server."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from starlette.responses import HTMLResponse


@cache
def _document() -> tuple[str, str]:
    html, css, js = (files(__name__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    style, script = (base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in (css, js))
    policy = (
        f"default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return html.replace("<style></", f"<style>{css}</").replace("<script></", f"<script>{js}</"), policy


async def page() -> HTMLResponse:
    html, policy = _document()
    return HTMLResponse(html, headers={"content-security-policy": policy})
