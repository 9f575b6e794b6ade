"""What each fault of an S3 request means: whether to ask again, and what to tell the user."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from botocore import exceptions
from botocore.exceptions import BotoCoreError, ClientError
from botocore.parsers import ResponseParserError

from ckptforge.errors import ConversionError
from ckptforge.storage.patience import PassingFault, Patience
from ckptforge.storage.s3_profiles import SETTING, profile_of

T = TypeVar("T")
_LOG_IN_AGAIN = "the AWS login has expired. Log in again, as with `aws sso login`, or renew AWS_SESSION_TOKEN."
_EXPIRED = ("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "InvalidToken")
_PASSING_STATUSES = (408, 409, 429)  # 409: another write of the key was under way
_PASSING_NAMES = ("RequestTimeout", "BadDigest", "IncompleteBody", "Throttling")
_NO_CREDENTIALS = (exceptions.NoCredentialsError, exceptions.PartialCredentialsError, exceptions.ProfileNotFound)
_BAD_PROFILE = (exceptions.ProfileNotFound, exceptions.InvalidConfigError, exceptions.ConfigParseError)
_LAPSED_LOGIN = (exceptions.SSOError, exceptions.TokenRetrievalError, exceptions.LoginError)


def ask(patience: Patience, action: str, uri: str, request: Callable[[], T]) -> T:
    """Make a request, again and again while its faults are passing ones."""
    profile = profile_of(uri)
    failed = f"Could not {action} {uri}" + (f" through the profile {profile}" if profile else "")

    def coded_request() -> T:
        try:
            return request()
        except ClientError as error:
            raise _refusal(failed, error) from error
        except (BotoCoreError, ResponseParserError, OSError, ValueError) as error:
            raise _unanswered(failed, error, profile) from error
        except RuntimeError as error:
            if "credentials are still expired" not in str(error):  # botocore has no class for this
                raise
            raise ConversionError("access_denied", f"{failed}: {_LOG_IN_AGAIN}") from error

    return patience.retry(coded_request, _most_tries())


def _most_tries() -> int | None:
    given = os.environ.get("AWS_MAX_ATTEMPTS", "").strip()
    if given and not (given.isdecimal() and int(given)):
        raise ConversionError("invalid_setting", "AWS_MAX_ATTEMPTS must be a whole number, 1 or more.")
    return int(given) if given else None


def status(error: ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def error_name(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code") or str(status(error))


@contextmanager
def tolerating(*answers: int | str) -> Iterator[None]:
    """Passes over a refusal with one of these statuses or names."""
    try:
        yield
    except ClientError as error:
        if status(error) not in answers and error_name(error) not in answers:
            raise


def _refusal(failed: str, error: ClientError) -> ConversionError:
    """Servers' messages can quote keys and signed URLs, so only the error's name is passed on."""
    name = error_name(error)
    answered = f"{failed}: the store answered {name}."
    if name in _EXPIRED:
        return ConversionError("access_denied", f"{failed}: {_LOG_IN_AGAIN}")
    if name == "InvalidObjectState":
        message = f"{failed}: it is archived. Restore it with `aws s3api restore-object`, then convert again."
        return ConversionError("storage_error", message, retryable=False)
    if name == "RequestTimeTooSkewed":
        return ConversionError("access_denied", f"{answered} Correct this machine's clock.")
    if name == "NoSuchBucket":
        return ConversionError("storage_error", f"{failed}: no such bucket. Create it first.", retryable=False)
    if name in _PASSING_NAMES or status(error) in _PASSING_STATUSES or (status(error) >= 500 and status(error) != 501):
        return PassingFault(answered)
    if name.startswith("KMS.") or "kms:" in str(error):
        advice = "Its KMS key must be enabled, and allow kms:Decrypt and, for writing, kms:GenerateDataKey."
        return ConversionError("access_denied", f"{answered} {advice}")
    if status(error) in (401, 403):
        return ConversionError("access_denied", f"{failed}: {name}. Check the AWS credentials and the bucket's policy.")
    if name == "400":  # the reply to a HEAD has no body to give a reason in
        return ConversionError("access_denied", f"{answered} Most likely {_LOG_IN_AGAIN}")
    return ConversionError("storage_error", answered, retryable=status(error) not in (400, 405, 411, 413, 501))


def _unanswered(failed: str, error: Exception, profile: str | None) -> ConversionError:
    if profile and isinstance(error, _BAD_PROFILE):
        advice = f"Correct it in ~/.aws/config or AWS_CONFIG_FILE, or its name in {SETTING}."
        return ConversionError("invalid_setting", f"{failed}: that profile is missing or incomplete. {advice}")
    if isinstance(error, _NO_CREDENTIALS):
        advice = (
            "Give the profile its keys" if profile else "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a profile"
        )
        return ConversionError("access_denied", f"{failed}: no AWS credentials. {advice}.")
    if isinstance(error, _LAPSED_LOGIN):
        return ConversionError("access_denied", f"{failed}: {_LOG_IN_AGAIN}")
    if isinstance(error, exceptions.CredentialRetrievalError):
        message = f"{failed}: the {error.kwargs['provider']} provider gave no AWS credentials. Log in again."
        return ConversionError("access_denied", message, retryable=True)
    if isinstance(error, exceptions.ParamValidationError):
        return ConversionError("invalid_recipe", f"{failed}: not a valid bucket and key.")
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        message = f"{failed}: the store's certificate is not trusted. Name its authority in AWS_CA_BUNDLE."
        return ConversionError("storage_error", message, retryable=False)
    endpoint = "its endpoint_url" if profile else "AWS_ENDPOINT_URL"
    message = f"{failed}: {type(error).__name__}. Check {endpoint} and that the store is up."
    on_the_way = exceptions.HTTPClientError | exceptions.ConnectionError | exceptions.IncompleteReadError | OSError
    return PassingFault(message) if isinstance(error, on_the_way) else ConversionError("storage_error", message)
