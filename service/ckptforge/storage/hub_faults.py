"""What each fault of a request to the Hub means: whether to ask again, and what to tell the user."""

import re
from collections.abc import Callable, Mapping
from typing import Literal, TypeVar

from huggingface_hub import errors

from ckptforge.errors import ConversionError
from ckptforge.storage.patience import PassingFault

T = TypeVar("T")
Action = Literal["read", "write"]
_LOG_IN = "Set HF_TOKEN, or run `hf auth login`"
_SECRET = re.compile(r"hf_\w+|https?://\S+\?\S*")


def coded(action: Action, uri: str, request: Callable[[], T]) -> T:
    try:
        return request()
    except Exception as error:  # the HTTP library, and so its errors, varies with huggingface_hub's release
        cause = error.__cause__ if type(error) is RuntimeError else None  # as a failed upload is wrapped
        raise _meaning(cause or error, action, uri) from None  # the cause can quote the token or a signed link


def answered(status: int, headers: Mapping[str, str], action: Action, uri: str) -> ConversionError:
    message = f"Could not {action} {uri}: the Hub answered {status}."
    if status == 429:
        return PassingFault(f"{message} Its limit on requests is higher with an HF_TOKEN.", _time_to_wait(headers))
    if status == 408 or status >= 500:
        return PassingFault(message)
    if action == "write" and status in (409, 412):
        return PassingFault(f"{message} Other commits keep coming first.")
    reason = _SECRET.sub("…", headers.get("X-Error-Message", ""))[:300] if action == "write" else ""
    return ConversionError("storage_error", f"{message} {reason}".strip(), retryable=False)


def _time_to_wait(headers: Mapping[str, str]) -> int:
    """The Hub says `RateLimit: "resolvers";r=0;t=55`, and a CDN `Retry-After: 55`."""
    found = re.search(r";\s*t=(\d{1,9})", headers.get("RateLimit", ""))
    found = found or re.fullmatch(r"(\d{1,9})", headers.get("Retry-After", ""))
    return int(found[1]) if found else 0


def _meaning(error: BaseException, action: Action, uri: str) -> ConversionError:
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    match error:
        case ConversionError():
            return error
        case errors.HFValidationError():
            return ConversionError("invalid_recipe", f"{uri} is not a valid repository name. Write hf://owner/name.")
        case errors.OfflineModeIsEnabled():
            advice = "Unset it" if action == "write" else "Unset it, or give the path of a downloaded copy"
            message = f"Could not {action} {uri}: HF_HUB_OFFLINE is set. {advice}."
            return ConversionError("storage_error", message, retryable=False)
        case _ if action == "write" and (
            status in (401, 402, 403) or isinstance(error, errors.LocalTokenNotFoundError)
        ):
            advice = f"{_LOG_IN}, with a token that may write there, and check the owner's storage quota."
            return ConversionError("access_denied", f"The Hub does not let this process write {uri}. {advice}")
        case errors.HfHubHTTPError() if action == "write":
            return answered(error.response.status_code, error.response.headers, action, uri)
        case errors.GatedRepoError():
            return ConversionError("access_denied", f"{uri} is gated. Ask for access on its Hub page. {_LOG_IN}.")
        case errors.RevisionNotFoundError():
            message = f"{uri} names a revision that the repository does not have. Check what follows the @."
            return ConversionError("source_not_found", message)
        case _ if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
            message = f"Nothing is at {uri}. Check the spelling. {_LOG_IN}, if the repository is private."
            return ConversionError("source_not_found", message)
        case _ if status in (401, 403):
            return ConversionError("access_denied", f"The Hub refused {uri} (HTTP {status}). {_LOG_IN}.")
        case errors.HfHubHTTPError():
            return answered(error.response.status_code, error.response.headers, action, uri)
    message = f"Could not {action} {uri}: {type(error).__name__}. Check the network, and HF_ENDPOINT if it is set."
    return PassingFault(message)
