"""TensorRT-LLM's release numbers."""

from dataclasses import dataclass, field

from packaging.version import InvalidVersion, Version

from ..findings import refusal

LATEST = "1.4.0rc1"
"""The newest release that has a wheel."""


@dataclass(frozen=True, order=True)
class Release:
    version: Version
    """The version without a `.dev`, `.post` or local part: such a build counts as the release it names."""
    name: str = field(compare=False)

    @classmethod
    def parse(cls, name: str) -> "Release":
        if name.strip().lower() == "latest":
            name = LATEST
        try:
            version = Version(name)
        except InvalidVersion:
            version = None
        if version is None or len(version.release) < 2:
            raise refusal("option-invalid", f"{name!r:.80} is no TensorRT-LLM version", "--trtllm 1.2.1")
        candidate = "".join(map(str, version.pre or ()))
        return cls(Version(version.base_version + candidate), name.strip())

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Since:
    """A row of the release table: when the host gained something, and where that was read.

    A release is cut some days before `version.py` moves on. So a change that was merged late under one
    number may be in that release or only in the next, and the row then names both.
    """

    release: Release | None
    """The first release that is known to have it, or None if none is."""
    source: str
    """TensorRT-LLM's pull requests and issues, or a file of the host at a release."""
    earliest: Release
    """The first release that may have it."""

    @classmethod
    def of(cls, release: str | None, source: str, *, earliest: str = "") -> "Since":
        first = Release.parse(earliest or release or "")
        return cls(Release.parse(release) if release else None, source, first)

    def holds(self, release: Release) -> bool | None:
        """Whether `release` has the capability, or None if that is not known."""
        if release < self.earliest:
            return False
        return True if self.release and release >= self.release else None

    def lacks(self, release: Release) -> bool:
        return self.holds(release) is False

    @property
    def doubt(self) -> str:
        """The text that describes the doubt about a release between `earliest` and `release`."""
        latest = f" and {self.release} at the latest" if self.release else ""
        return f"the release that changed this is not known: {self.earliest} at the earliest{latest}"

    def __str__(self) -> str:
        return str(self.release or self.earliest)
