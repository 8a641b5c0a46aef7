"""Files on disk: their formats, and how they are written, locked and deleted, also on NFS."""

from retro.storage.deleting import delete, empty_trash, scratch_folder
from retro.storage.digests import file_digest, fingerprint
from retro.storage.formats import PARSE_ERRORS, Format, FormatVersionError, is_our_output
from retro.storage.leases import Lease, allow_leases, is_leased_elsewhere
from retro.storage.locks import committing, lock_domain, locked
from retro.storage.overwriting import require_replaceable, require_vacant, write_output
from retro.storage.paths import (
    INNER_STAGING,
    StrPath,
    cache_folder,
    is_deleted,
    is_hub_name,
    is_vacant,
    nearest_folder,
    partial_name,
)
from retro.storage.writing import (
    made_folder,
    replacing,
    staged_folder,
    sync,
    write_json,
    write_text,
)

__all__ = [
    "INNER_STAGING",
    "PARSE_ERRORS",
    "Format",
    "FormatVersionError",
    "Lease",
    "StrPath",
    "allow_leases",
    "cache_folder",
    "committing",
    "delete",
    "empty_trash",
    "file_digest",
    "fingerprint",
    "is_deleted",
    "is_hub_name",
    "is_leased_elsewhere",
    "is_our_output",
    "is_vacant",
    "lock_domain",
    "locked",
    "made_folder",
    "nearest_folder",
    "partial_name",
    "replacing",
    "require_replaceable",
    "require_vacant",
    "scratch_folder",
    "staged_folder",
    "sync",
    "write_json",
    "write_output",
    "write_text",
]
