"""Send the report. The URL is a secret, so no message quotes it or an exception, which may hold its host."""

import http.client
import ssl
import threading
import urllib.error
import urllib.request

import kernelproof

TIME_LIMIT_S = 30.0


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: object, **options: object) -> None:
        return None


def post(body: str, url: str, *, time_limit_s: float = TIME_LIMIT_S) -> str | None:
    """Post a text. The result is a warning, or None if it was delivered."""
    url = url.strip()  # A pasted secret often ends in a line break.
    if not url.lower().startswith(("http://", "https://")):
        return "the report was not sent: the webhook's URL must start with https:// or http://"
    # A socket's limit holds for each read, and not for looking up the host.
    answers: list[str | None] = []
    sender = threading.Thread(target=lambda: answers.append(_attempt(body, url, time_limit_s)), daemon=True)
    sender.start()
    sender.join(time_limit_s)
    why = answers[0] if answers else "the webhook did not answer in time"
    return why and f"the report was not sent: {why}"


def _attempt(body: str, url: str, time_limit_s: float) -> str | None:
    headers = {"Content-Type": "application/json", "User-Agent": f"kernelproof/{kernelproof.__version__}"}
    try:
        request = urllib.request.Request(url, body.encode(), headers, method="POST")
        urllib.request.build_opener(_NoRedirect).open(request, timeout=time_limit_s).close()
    except urllib.error.HTTPError as error:
        error.close()
        answer = f"the webhook answered {error.code}"
        return f"{answer}, and no redirect is followed" if 300 <= error.code < 400 else answer
    except (ValueError, OverflowError, http.client.InvalidURL):
        return "the webhook's URL is not valid"
    except (OSError, http.client.HTTPException) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        if isinstance(cause, TimeoutError):
            return "the webhook did not answer in time"
        if isinstance(cause, ssl.SSLCertVerificationError):
            return "the webhook's certificate is not trusted"
        return f"the webhook could not be reached ({type(cause).__name__})"
    return None
