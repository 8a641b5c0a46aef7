"""Finding the files of a Hugging Face model or tokenizer, in a folder or on the hub."""

import json
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from retro.errors import RetroError, import_extra
from retro.storage import PARSE_ERRORS, split_revision

CONFIG = "config.json"
# By name, as the hub's client has changed its HTTP library between releases.
_NO_CONNECTION = ("OfflineModeIsEnabled", "ConnectError", "ConnectTimeout")


class HubError(RetroError):
    """The hub failed to supply a file that may well exist."""


class Repository:
    """A folder, or a name on the hub, whose files are downloaded when they are first asked for.

    The name may end with @ and a branch, a tag or a commit.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_folder = Path(name).is_dir()
        self._repo_id, self._revision = split_revision(name)
        self.pinned_name: str | None = None  # NAME@COMMIT, once the hub has supplied a file
        # Set once there is no connection and no list of the files. What is not cached is then
        # assumed not to exist.
        self.trusts_cache = False

    @property
    def hub_name(self) -> str | None:
        """Its name, once the hub has shown that it is not a path, which would be private."""
        return self.name if self.pinned_name else None

    def find(self, file: str) -> Path | None:
        """Return the path of `file`, or None if there is no such file."""
        if self.is_folder:
            path = Path(self.name, file)
            return path if path.is_file() else None
        hub = import_extra("huggingface_hub", "hf")
        try:
            found = hub.hf_hub_download(
                self._repo_id, file, revision=self._revision, local_files_only=self.trusts_cache
            )
        except hub.errors.RevisionNotFoundError as error:
            raise RetroError(
                f"{self.name} names no revision of {self._repo_id}; give one of its branches, tags "
                "or commits"
            ) from error
        except hub.errors.RemoteEntryNotFoundError:
            return None
        except hub.errors.LocalEntryNotFoundError as error:
            self._require_absent(file, error.__cause__ or error)
            return None
        except (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError) as error:
            raise self.unavailable(f"{file}: {_reason(error)}") from error
        except Exception as error:  # the hub's and the transport's errors share no base class
            raise self._failure(file, error) from error
        # The cache's folder is named for the commit. Keep to it, even if the branch moves on.
        self._revision = Path(found).parent.name
        self.pinned_name = f"{self._repo_id}@{self._revision}"
        return Path(found)

    def require(self, file: str) -> Path:
        """Return the path of a `file` that other files say is there."""
        path = self.find(file)
        if path is None:
            raise RetroError(f"{self.name} lacks {file}; fetch or upload the whole model again")
        return path

    def our_folder(self) -> Path | None:
        """Return the folder into which its files arrive if it is a model of ours, or else None."""
        config = self.find(CONFIG)
        with suppress(*PARSE_ERRORS):  # whoever reads a damaged config says what is wrong
            if config and json.loads(config.read_bytes()).get("format") == "retro model":
                return config.parent
        return None

    def unavailable(self, reason: str) -> RetroError:
        """Return the error for a name that is neither a folder nor to be had from the hub."""
        return RetroError(
            f"{self.name} does not exist here, and Hugging Face did not supply it ({reason}); "
            "check the path or name, your access and the connection"
        )

    def _require_absent(self, file: str, cause: BaseException) -> None:
        """Refuse to go on without `file`, which is not cached, unless it does not exist."""
        if self.trusts_cache or _status(cause) == HTTPStatus.NOT_FOUND:  # as mirrors say it
            return
        exists = self._exists_by_cache(file)
        if exists is None and type(cause).__name__ in _NO_CONNECTION:
            self.trusts_cache = True
        elif exists is not False:
            raise self._failure(file, cause) from cause

    def _exists_by_cache(self, file: str) -> bool | None:
        """Return whether the hub has `file`, as it said earlier, or None if it never did."""
        hub = import_extra("huggingface_hub", "hf")
        if (
            hub.try_to_load_from_cache(self._repo_id, file, revision=self._revision)
            is hub._CACHED_NO_EXIST
        ):
            return False
        try:
            entries = hub.get_cached_repo_tree(self._repo_id, revision=self._revision)
            return any(entry.path == file for entry in entries)
        except hub.errors.CachedRepoTreeNotFoundError:
            return None

    def _failure(self, file: str, cause: BaseException) -> RetroError:
        is_denied = _status(cause) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        if is_denied and file == CONFIG:  # which is asked for first, so the name may be a typo
            return self.unavailable(f"{file}: {_reason(cause)}")
        return HubError(
            f"{self.name} needs {file}, which could not be fetched from Hugging Face "
            f"({_reason(cause)}); check your access and the connection, and try again"
        )


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _reason(error: BaseException) -> str:
    if status := _status(error):
        return f"status {status}"
    return getattr(error, "strerror", None) or type(error).__name__
